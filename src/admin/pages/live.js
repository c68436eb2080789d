// @ts-check
// Keeps a page current. It polls `/version`, and when that changes it fetches the page again and patches the document
// in place, which preserves the scroll position, the focus, typed text and expanded sections.

const POLL_INTERVAL_MS = 1000;
/** After a slow refresh, the next poll waits this multiple of its duration, which bounds the load on the proxy. */
const BACKOFF_FACTOR = 10;
const MAX_POLL_INTERVAL_MS = 15000;
const FETCH_TIMEOUT_MS = 30000;
/** A page follows new messages while it is scrolled to within this distance of its end. */
const FOLLOW_DISTANCE_PX = 80;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const toggle = /** @type {HTMLButtonElement} */ (document.querySelector("#live"));
/** @type {string | undefined} */
let renderedVersion;
let isPaused = false;

/** @param {Node} node @returns {string} */
function getId(node) {
  return node instanceof Element ? node.id : "";
}

/** Makes `target` equal to `source`, except that `details` elements keep their state.
 * @param {Node} target @param {Node} source @returns {void} */
function patchNode(target, source) {
  if (target.isEqualNode(source)) return;
  if (!(target instanceof Element && source instanceof Element)) {
    target.nodeValue = source.nodeValue;
    return;
  }
  for (const name of new Set([...target.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (name === "open" || value === target.getAttribute(name)) continue;
    if (value === null) target.removeAttribute(name);
    else target.setAttribute(name, value);
  }
  patchChildren(target, source);
}

/** Pairs children by id, and those without an id by position.
 * @param {Element} target @param {Element} source @returns {void} */
function patchChildren(target, source) {
  const sourceIds = new Set([...source.children].map(getId));
  /** @type {Map<string, ChildNode>} */
  const childrenById = new Map();
  for (const child of [...target.children].filter(getId)) {
    if (sourceIds.has(child.id)) childrenById.set(child.id, child);
    else child.remove();
  }
  let next = target.firstChild;
  const removeNext = () => {
    const removed = next;
    next = next?.nextSibling ?? null;
    removed?.remove();
  };
  for (const child of [...source.childNodes]) {
    let match = childrenById.get(getId(child));
    if (match) while (next && !getId(next)) removeNext();
    else if (next && !getId(child) && !getId(next) && next.nodeName === child.nodeName) match = next;
    if (match && match === next) next = match.nextSibling;
    else target.insertBefore(match ?? child, next);
    if (match) patchNode(match, child);
  }
  while (next) removeNext();
}

/** @param {string} path @returns {Promise<Response>} */
function fetchPath(path) {
  // A relative URL would inherit the credentials of a login URL, which `fetch` rejects.
  return fetch(location.origin + path, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
}

/** @returns {void} */
function scrollToNewest() {
  if (main.querySelector("[data-follow]")) scrollTo(0, document.documentElement.scrollHeight);
}

/** @returns {Promise<void>} */
async function refreshIfChanged() {
  const versionResponse = await fetchPath("/version");
  if (!versionResponse.ok) throw new Error(`/version returned status ${versionResponse.status}`);
  const version = await versionResponse.text();
  if (version === renderedVersion) return;
  // An error page is shown too, so that the text of a deleted session leaves the screen.
  const response = await fetchPath(location.pathname + location.search);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const content = page.querySelector("main");
  if (!content) throw new Error(`the response with status ${response.status} is not a page`);
  if (isPaused) return;
  const isAtEnd = scrollY + innerHeight >= document.documentElement.scrollHeight - FOLLOW_DISTANCE_PX;
  patchChildren(main, content);
  document.title = page.title;
  if (isAtEnd) scrollToNewest();
  renderedVersion = response.status < 500 ? version : undefined;
}

/** @param {"Live" | "Paused" | "Offline"} state @returns {void} */
function showState(state) {
  toggle.textContent = toggle.dataset.state = state;
  toggle.title = state === "Paused" ? "Resume updates" : "Pause updates";
}

/** @returns {Promise<void>} */
async function poll() {
  const startTime = performance.now();
  if (!isPaused && !document.hidden) {
    const isOnline = await refreshIfChanged().then(() => true, () => false);
    if (!isPaused) showState(isOnline ? "Live" : "Offline");
  }
  const backoff = Math.min(BACKOFF_FACTOR * (performance.now() - startTime), MAX_POLL_INTERVAL_MS);
  setTimeout(poll, Math.max(POLL_INTERVAL_MS, backoff));
}

toggle.addEventListener("click", () => {
  isPaused = !isPaused;
  showState(isPaused ? "Paused" : "Live");
});
toggle.hidden = false;
showState("Live");
if (!location.hash) scrollToNewest();
setTimeout(poll, POLL_INTERVAL_MS);
