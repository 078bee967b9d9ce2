// Continues the manual's example, which defines `hooks`.

const endpoint = await hooks.POST("/webhooks/endpoints", {
  body: {
    url: "https://example.com/hooks",
    account: "acme",
    filter: { data: { total: { $gte: 100 } } },
    body: { amount: "{data.total}" },
    scheme: { content: "{body}", headers: { "Acme-Signature": "{signature}" } },
    oauth2: { token_url: "https://example.com/token", client_id: "id", client_secret: "a long secret" },
  },
});
const link = await hooks.POST("/webhooks/portal-links", { body: { account: "acme" } });
const minimalEvent = await hooks.POST("/webhooks/events", { body: { type: "a.b" } });
const batch = await hooks.POST("/webhooks/events/batch", {
  params: { header: { "Idempotency-Key": "import" } },
  body: [1, 100].map((total) => ({ type: "a.b", account: "acme", data: { total } })),
});
// @ts-expect-error: `type` is required
const rejected = await hooks.POST("/webhooks/events", { body: { account: "acme" } });
if (endpoint.error || link.error || minimalEvent.error || batch.error) throw new Error(JSON.stringify([endpoint, link, minimalEvent, batch]));

const result: { secret: string; url: string; sequence: number; deliveries: number[]; field?: string } = {
  secret: endpoint.data.secret,
  url: link.data.url,
  sequence: minimalEvent.data.sequence,
  deliveries: batch.data.map((event) => event.deliveries.length),
  field: rejected.error?.field,
};
console.log(JSON.stringify(result));
