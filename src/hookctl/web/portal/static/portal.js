// Stores the session, fetches server-rendered pages and polls them for updates. It contains no business logic.

const REFRESH_MS = 2500;
const IDLE_AFTER_MS = 60000; // after this long without a page change or user input, poll at a quarter of the rate
// Each timeout includes the response body. A POST may wait for a lock or a receiver, and a download may be 32 MiB.
const TIMEOUT_SECONDS = { refresh: 10, get: 30, post: 180, download: 600 };
const getElement = (id) => document.getElementById(id);
const page = getElement("page");

let sessionState = history.state ?? syncSessionStorage(); // {link, session, tabSessions}
let pageGeneration = 0; // incremented on navigation, so that a late response for a previous page is discarded
let liveHtmlById = new Map(); // element id -> the HTML last received for that [data-live] element
let activeAt = 0;
let updatedAt = 0; // when the current page was last fetched

// The session is stored in history.state, which survives a reload and works in any iframe. sessionStorage, which an
// iframe may be denied, is needed only when the user enters the URL again. Writes `value`, if any, then reads.
function syncSessionStorage(value) {
  try {
    if (value !== undefined) sessionStorage.setItem(location.pathname, JSON.stringify(value));
    return JSON.parse(sessionStorage.getItem(location.pathname));
  } catch {
    return null;
  }
}

// History navigation can return to every sign-in link that this tab has opened. `tabSessions` maps each to its
// session, or to null before it is redeemed, so that signing out can end them all.
function saveSessionState(value) {
  const tabSessions = {};
  for (const state of [syncSessionStorage(), sessionState, value]) {
    for (const [link, session] of Object.entries(state?.tabSessions ?? {})) tabSessions[link] ??= session;
  }
  if (value?.link) tabSessions[value.link] ??= value.session ?? null;
  sessionState = value && { ...value, tabSessions };
  syncSessionStorage(sessionState);
  history.replaceState(sessionState, "");
}

const getCurrentPath = () => (location.hash.startsWith("#/") ? location.hash.slice(1) : "/");

const getBearerToken = () => sessionState?.session ?? sessionState?.link;

// Resolves to a response whose body has already arrived. Throws a problem document.
async function sendRequest(path, { body, token = getBearerToken(), timeout = TIMEOUT_SECONDS[body ? "post" : "get"] } = {}) {
  const signal = AbortSignal.timeout(timeout * 1000);
  let response;
  try {
    const received = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { authorization: `Bearer ${encodeURIComponent(token ?? "")}` },
      body,
      credentials: "same-origin", // for a reverse proxy with its own authentication
      signal,
    });
    response = new Response(await received.arrayBuffer(), received);
  } catch {
    const reason = `the server ${signal.aborted ? `did not respond within ${timeout} seconds` : "cannot be reached"}`;
    const advice = body && signal.aborted ? "this may or may not have taken effect, so check before repeating it" : "try again";
    throw { reason, detail: `${reason}; ${advice}` };
  }
  if (response.status === 401) {
    const html = await response.text();
    if (token === getBearerToken()) renderPage(html); // otherwise the tab has switched sessions
    throw { ended: true };
  }
  if (!response.ok) throw await response.json().catch(() => ({ detail: `the server answered ${response.status}` }));
  return response;
}

// `path` comes from the address bar, so prevent path traversal out of pages/.
function buildPageUrl(path) {
  const [base, url] = ["pages/", `pages${path}`].map((relativeUrl) => new URL(relativeUrl, location.href).href);
  return url.startsWith(base) ? url : base;
}

function renderPage(html) {
  pageGeneration++;
  activeAt = Date.now();
  markUpdated();
  page.innerHTML = html;
  liveHtmlById = new Map([...page.querySelectorAll("[data-live]")].map((liveElement) => [liveElement.id, liveElement.outerHTML]));
  document.title = page.querySelector("main").dataset.title ?? document.title;
  for (const input of page.querySelectorAll("[data-timestamp]")) {
    const date = new Date(input.dataset.timestamp);
    if (!isNaN(date)) input.value = new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 16);
  }
  updateRelativeTimes();
  getElement("announcer").textContent = page.querySelector("[data-announce]")?.textContent ?? "";
  // In an iframe, do not take the focus from the parent page.
  if (window === top || document.hasFocus()) page.querySelector("h1").focus({ preventScroll: true });
  scrollTo(0, 0);
}

function markUpdated() {
  updatedAt = Date.now();
  getElement("stale").hidden = true;
}

function markStale(problem) {
  const notice = getElement("stale");
  const since = new Date(updatedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  const text = `Not updated since ${since}. ${formatSentence({ detail: problem.reason ?? problem.detail })} Retrying…`;
  notice.hidden = false;
  if (notice.textContent !== text) notice.textContent = text; // a screen reader announces every assignment
}

function showFailure(problem) {
  if (problem.ended) return;
  renderPage((page.querySelector("header")?.outerHTML ?? "") + getElement("failure").innerHTML);
  page.querySelector("main p").textContent = formatSentence(problem);
}

const formatSentence = ({ detail = "something went wrong" }) => `${detail[0].toUpperCase()}${detail.slice(1)}.`;

const redeemLink = async (link) => (await (await sendRequest("sign-in", { body: " ", token: link })).json()).session;

// The link stays in the session state until this succeeds, so a reload retries it.
async function signIn(link) {
  const session = await redeemLink(link);
  saveSessionState(sessionState.link === link ? { link, session } : { ...sessionState, tabSessions: { [link]: session } });
}

async function endSession([link, session]) {
  try {
    await sendRequest("sign-out", { body: " ", token: session ?? (await redeemLink(link)) });
  } catch (problem) {
    if (!problem.ended) throw problem;
  }
}

// The current session ends last, so that the page reports success only when all have ended.
async function signOut() {
  saveSessionState(sessionState); // another frame of this tab may have opened a link
  const { link: currentLink, session, tabSessions } = sessionState;
  await Promise.all(Object.entries(tabSessions).filter(([link]) => link !== currentLink).map(endSession));
  await endSession([currentLink, session]);
}

async function loadPage() {
  const link = location.hash.match(/^#link=(.*)/)?.[1];
  const [requestGeneration, previousLink] = [++pageGeneration, sessionState?.link];
  if (link !== undefined) history.replaceState(link === previousLink ? sessionState : { link }, "", "#/");
  saveSessionState(history.state ?? sessionState);
  liveHtmlById.clear();
  getElement("confirm").close();
  if (sessionState?.link !== previousLink) page.replaceChildren(); // never use one account's page with another's session
  try {
    if (sessionState && !sessionState.session) await signIn(sessionState.link);
    const html = await (await sendRequest(buildPageUrl(getCurrentPath()))).text();
    if (requestGeneration === pageGeneration) renderPage(html);
  } catch (problem) {
    if (requestGeneration === pageGeneration) showFailure(problem);
  }
}

async function pollPage(pollCount = 0) {
  const requestGeneration = pageGeneration;
  const isDue = pollCount % 4 === 0 || Date.now() - activeAt < IDLE_AFTER_MS;
  if (isDue && !document.hidden && liveHtmlById.size && !getElement("confirm").open) {
    try {
      const response = await sendRequest(buildPageUrl(getCurrentPath()), { timeout: TIMEOUT_SECONDS.refresh });
      const fetchedDocument = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!fetchedDocument.querySelector("main[data-title]")) throw { detail: "the response is not a portal page" };
      if (requestGeneration === pageGeneration) updateLiveParts(fetchedDocument);
    } catch (problem) {
      if (requestGeneration === pageGeneration) markStale(problem);
    }
  }
  if (getElement("stale").hidden) updateRelativeTimes(); // updating relative times would make a stale page look current
  setTimeout(pollPage, REFRESH_MS, pollCount + 1);
}

function updateLiveParts(fetchedDocument) {
  markUpdated();
  for (const [id, previousHtml] of liveHtmlById) {
    const [currentElement, liveElement] = [getElement(id), fetchedDocument.getElementById(id)];
    if (!liveElement || previousHtml === liveElement.outerHTML || isInUse(currentElement)) continue;
    if (liveElement.matches("[data-live]")) liveHtmlById.set(id, liveElement.outerHTML);
    else liveHtmlById.delete(id); // the element is no longer live
    activeAt = Date.now();
    replaceKeepingFocus(currentElement, liveElement);
  }
}

const isInUse = (liveElement) =>
  liveElement.querySelector("[aria-busy], .error") || (!getSelection().isCollapsed && getSelection().containsNode(liveElement, true));

function replaceKeepingFocus(currentElement, liveElement) {
  const focused = currentElement.contains(document.activeElement) && document.activeElement;
  currentElement.replaceWith(liveElement);
  if (!focused) return;
  const getElementKey = (element) => element.getAttribute("href") ?? element.tagName + element.textContent;
  const counterpart = [...liveElement.querySelectorAll(focused.tagName)].find((candidate) => getElementKey(candidate) === getElementKey(focused));
  (counterpart ?? page.querySelector("h1")).focus({ preventScroll: true });
}

function updateRelativeTimes() {
  const formatter = new Intl.RelativeTimeFormat("en");
  for (const element of page.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    const seconds = (date - Date.now()) / 1000;
    const [unit, size] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, length]) => Math.abs(seconds) >= length) ?? ["second", 1];
    const [isNow, now] = element.closest("[data-due]") ? [seconds < 2, "now"] : [Math.abs(seconds) < 2, "just now"];
    const relativeTime = isNow ? now : formatter.format(Math.trunc(seconds / size), unit);
    const clockTime = date.toLocaleTimeString([], { timeStyle: "short" });
    element.title = date.toLocaleString([], { dateStyle: "medium", timeStyle: "long" });
    const text = seconds >= 60 ? `${relativeTime} (${clockTime})` : relativeTime;
    if (element.textContent !== text) element.textContent = text;
  }
}

function askConfirmation(question, buttonLabel) {
  const dialog = getElement("confirm");
  getElement("question").textContent = question;
  dialog.querySelector("[value=yes]").textContent = buttonLabel;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

// Shows `problem` next to its field. The form is not re-rendered, so it keeps the user's input.
function showFormError(form, problem) {
  const field = [...form.querySelectorAll("[data-field]")].find((candidate) => candidate.dataset.field === problem.field);
  const message = Object.assign(document.createElement("p"), { className: "error", id: "form-error", role: "alert" });
  message.textContent = formatSentence(problem);
  if (!field) return (form.closest(".callout, .heading") ?? form).after(message), message.scrollIntoView({ block: "nearest" });
  field.append(message);
  field.closest("details")?.setAttribute("open", "");
  const inputs = [...field.querySelectorAll("input, textarea, select")].filter((candidate) => candidate.checkVisibility());
  const input = inputs.find((candidate) => candidate.matches(".opened > :not([type=search])")) ?? inputs[0];
  input?.setAttribute("aria-invalid", "true");
  input?.setAttribute("aria-errormessage", "form-error");
  input?.focus();
}

async function submitForm(form, button, path, targetId) {
  if (form.hasAttribute("aria-busy")) return;
  if (form.dataset.confirm && !(await askConfirmation(form.dataset.confirm, button.textContent))) return;
  getElement("form-error")?.remove();
  page.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
  const fields = new URLSearchParams(new FormData(form));
  for (const input of form.querySelectorAll("[data-timestamp]")) {
    if (input.value) fields.set(input.name, new Date(input.value).toISOString());
  }
  const isSearch = form.getAttribute("method") !== "post";
  if (isSearch) path = `${path}?${new URLSearchParams([...fields].filter(([, value]) => value))}`.replace(/\?$/, "");
  const [requestGeneration, token] = [pageGeneration, getBearerToken()];
  form.setAttribute("aria-busy", "true");
  try {
    const response = await sendRequest(buildPageUrl(path), isSearch ? {} : { body: fields });
    const html = await response.text();
    if (targetId) {
      if (requestGeneration === pageGeneration) getElement(targetId).innerHTML = html;
      return updateRelativeTimes();
    }
    // A POST response may contain a secret, so it is shown even after navigation, unless the session has changed.
    if (isSearch ? requestGeneration !== pageGeneration : token !== getBearerToken()) return;
    const location = response.headers.get("portal-location") ?? path;
    if (location !== getCurrentPath()) history.pushState(sessionState, "", `#${location}`);
    renderPage(html);
  } catch (problem) {
    if (targetId && requestGeneration === pageGeneration) getElement(targetId).replaceChildren();
    if (!problem.ended && requestGeneration === pageGeneration) showFormError(form, problem);
  } finally {
    form.removeAttribute("aria-busy");
  }
}

async function downloadFile(link) {
  const blob = await (await sendRequest(buildPageUrl(link.hash.slice(1)), { timeout: TIMEOUT_SECONDS.download })).blob();
  const anchor = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: link.download });
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60000);
}

// An iframe may be denied clipboard access, so the text is also selected for manual copying.
async function copyToClipboard(button) {
  getSelection().selectAllChildren(getElement(button.dataset.copy));
  const isCopied = await navigator.clipboard?.writeText(getElement(button.dataset.copy).textContent).then(() => true, () => false);
  getElement("announcer").textContent = button.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
}

page.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  submitForm(form, event.submitter, form.getAttribute("action").slice(1), form.dataset.into);
});

page.addEventListener("click", (event) => {
  const element = event.target.closest("a, button");
  // The second click of a double-click may hit a button on the page that the first click loaded.
  if (event.detail > 1 && element?.matches("button")) event.preventDefault();
  else if (element?.dataset.post) submitForm(element.form, element, element.dataset.post, element.dataset.into);
  else if (element?.dataset.copy) copyToClipboard(element);
  else if (element?.matches("[data-sign-out]")) signOut().catch(showFailure);
  else if (element?.matches("a[href^='#']")) {
    event.preventDefault(); // also for a new tab, which would have no session
    if (element.download) return downloadFile(element).catch(showFailure);
    if (element.hash !== location.hash) history.pushState(sessionState, "", element.hash);
    loadPage();
  }
});

page.addEventListener("input", ({ target }) => {
  for (const item of getElement(target.dataset.filterList)?.children ?? []) {
    item.hidden = !item.textContent.toLowerCase().includes(target.value.toLowerCase());
  }
});

for (const type of ["pointermove", "keydown", "focus"]) addEventListener(type, () => (activeAt = Date.now()));
addEventListener("popstate", loadPage);
// The back/forward cache restores a page as it was, even if its session has ended since.
addEventListener("pageshow", (event) => event.persisted && (page.replaceChildren(), loadPage()));
loadPage().then(() => setTimeout(pollPage, REFRESH_MS));
