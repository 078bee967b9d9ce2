// The same workloads on BullMQ and Redis. It reads PEER_MODULES, REDIS_PORT and WEBHOOK_SECRET from the environment.
// Usage: node bullmq.mjs [--fill JOBS_FILE] [--serve PORT --url-prefix URL] [--work CONCURRENCY]
import crypto from "node:crypto";
import fs from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import tls from "node:tls";
import { parseArgs } from "node:util";

const requirePeer = createRequire(`${process.env.PEER_MODULES}/`);
const bullmq = requirePeer("bullmq");
const undici = requirePeer("undici");
const optionNames = ["fill", "serve", "url-prefix", "work"];
const { values: args } = parseArgs({ options: Object.fromEntries(optionNames.map((name) => [name, { type: "string" }])) });
const options = { connection: { host: "127.0.0.1", port: +process.env.REDIS_PORT } };
// Tuned for many hosts: parse the CA certificates once, and keep idle connections open.
const connect = { secureContext: tls.createSecureContext() };
const dispatcher = new undici.Agent({ connect, keepAliveTimeout: 120e3 });
const secret = Buffer.from(process.env.WEBHOOK_SECRET.replace("whsec_", ""), "base64");

async function deliverJob(job) {
  const id = `msg_${job.id}`;
  const now = Math.trunc(Date.now() / 1e3);
  const mac = crypto.createHmac("sha256", secret).update(`${id}.${now}.`).update(job.data.body);
  const { statusCode, body } = await undici.request(job.data.url, {
    dispatcher,
    method: "POST",
    body: job.data.body,
    headers: [
      ...["content-type", "application/json", "webhook-id", id],
      ...["webhook-timestamp", `${now}`, "webhook-signature", `v1,${mac.digest("base64")}`],
    ],
  });
  await body.dump();
  if (statusCode > 299) throw new Error(`unexpected response status ${statusCode}`);
}

function openQueue() {
  return new bullmq.Queue("webhooks", { ...options, defaultJobOptions: { attempts: 9 } });
}

// The event's key is the job's id, so BullMQ ignores a repeated request.
async function enqueueEvent(queue, text) {
  const event = JSON.parse(text);
  const body = JSON.stringify({ type: event.type, timestamp: new Date(), account: event.account, data: event.data });
  await queue.add("webhook", { url: args["url-prefix"] + event.account, body }, { jobId: event.key });
}

if (args.fill) {
  const queue = openQueue();
  const jobs = JSON.parse(fs.readFileSync(args.fill)).map((data) => ({ name: "webhook", data }));
  while (jobs.length) await queue.addBulk(jobs.splice(0, 2000));
  await queue.close();
}
if (args.serve) {
  const queue = openQueue();
  const authorization = `Bearer ${process.env.WEBHOOK_SECRET}`;
  const server = http.createServer((request, response) => {
    const sendStatus = (status) => response.writeHead(status, { "content-length": 0 }).end();
    if (request.headers.authorization !== authorization) return sendStatus(401);
    let text = "";
    request.setEncoding("utf8").on("data", (chunk) => (text += chunk));
    request.on("end", () => enqueueEvent(queue, text).then(() => sendStatus(201)));
  });
  server.listen(+args.serve, "127.0.0.1");
}
if (args.work) new bullmq.Worker("webhooks", deliverJob, { ...options, concurrency: +args.work });
