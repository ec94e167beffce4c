// Signs in, fetches the figures again and again, and says when they are stale.

import { element } from "./elements.js";
import { duration } from "./quantities.js";
import { forgetTrends, noteTrends, sections } from "./sections.js";

const REFRESH_MS = 2000;
const RETRY_MS = 1000;
const TYPING_MS = 250;
const TIMEOUT_MS = 5000;
const OTHERS_OFFERED = 5;
const PASSWORD = "edgesched password";

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const kept = tabStorage();
const filterText = () => byId("filter").value.trim().toLowerCase();

let latest = null; // { overview, at, filter }
let timer;
let turn = 0; // an answer to an earlier turn's request is dropped

/** Keeps the password for this tab; or until a reload, where the browser forbids storage. */
function tabStorage() {
  try {
    return sessionStorage;
  } catch {
    return {};
  }
}

/** Resolves to { overview }, { refused } or { problem }. */
async function ask(filter) {
  // With no password it asks all the same, since a proxy in front may add one.
  const headers = kept[PASSWORD] ? { Authorization: `Bearer ${kept[PASSWORD]}` } : {};
  try {
    const query = filter && `?${new URLSearchParams({ filter })}`;
    const reply = await fetch(`page/overview${query}`, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (reply.status === 401) return { refused: true };
    const body = await reply.json();
    return reply.ok ? { overview: body } : { problem: body.error.replace(/^\w+: /, "") };
  } catch {
    return { problem: "this agent does not answer" };
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const filter = filterText();
  const { overview, refused, problem } = await ask(filter);
  if (mine !== turn) return;
  if (refused) return signOut(kept[PASSWORD] ? "That is not the password of a service, or it was revoked." : "");
  if (!document.hidden || !latest) timer = setTimeout(refresh, overview ? REFRESH_MS : RETRY_MS);
  if (overview) {
    latest = { overview, at: Date.now(), filter };
    noteTrends(overview.status.models);
    draw();
  }
  showFreshness(problem);
}

function draw() {
  if (!latest) return;
  const { overview } = latest;
  document.title = `${overview.status.mesh} · edgesched`;
  byId("mesh").textContent = overview.status.mesh;
  byId("viewer").textContent = overview.viewer;
  byId("login").hidden = true;
  main.hidden = byId("session").hidden = false;
  const selection = getSelection();
  const filter = filterText();
  const isSearching = filter !== latest.filter;
  for (const [id, contents] of Object.entries(sections)) {
    const section = byId(id);
    // Redrawing would take away what someone is about to copy.
    const isHeld = !selection.isCollapsed && section.contains(selection.anchorNode);
    section.classList.toggle("held", isHeld);
    if (!isHeld) section.replaceChildren(...contents(overview, filter, isSearching).filter(Boolean));
  }
}

function showFreshness(problem) {
  document.body.classList.toggle("stale", Boolean(problem));
  byId("pulse").textContent = problem ? "stale" : "live";
  byId("stale").hidden = !problem;
  if (!problem) return;
  const age = latest && `These figures are ${duration((Date.now() - latest.at) / 1000)} old`;
  const others = latest ? otherPages(latest.overview.status.nodes) : [];
  byId("stale").replaceChildren(
    `${age ?? "No figures yet"}: ${problem}. Still trying.`,
    ...(others.length ? [" Other agents serve this page: ", ...others] : []),
  );
}

function otherPages(nodes) {
  return nodes
    .filter((node) => node.http_port && node.state !== "down")
    .map((node) => ({ ...node, host: node.address.replace(/\d+$/, node.http_port) }))
    .filter(({ host }) => host !== location.host)
    .slice(0, OTHERS_OFFERED)
    .map(({ name, host, tls }) => {
      const href = `${tls ? "https:" : location.protocol}//${host}/`;
      return Object.assign(element("a", "", name), { href });
    });
}

function signOut(reason) {
  turn++;
  clearTimeout(timer);
  delete kept[PASSWORD];
  latest = null;
  forgetTrends();
  for (const id of [...Object.keys(sections), "mesh", "viewer", "stale"]) byId(id).replaceChildren();
  document.title = "edgesched";
  main.hidden = byId("session").hidden = byId("stale").hidden = true;
  byId("login").hidden = false;
  byId("refusal").textContent = reason;
  byId("password").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const password = byId("password").value.trim();
  byId("password").value = "";
  // fetch() would refuse to put anything else in a header, which would look like an outage.
  if (!/^[!-~]+$/.test(password)) return signOut("That is not the password of a service.");
  kept[PASSWORD] = password;
  byId("refusal").textContent = "";
  refresh();
});
byId("sign-out").addEventListener("click", () => signOut(""));
byId("filter").addEventListener("input", () => {
  draw();
  // The page has only some of the tasks, so the coordinator looks through the rest.
  turn++;
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MS);
});
// A tab that nobody sees costs the coordinator nothing.
document.addEventListener("visibilitychange", () => {
  if (document.hidden || !latest) return;
  if (Date.now() - latest.at > TIMEOUT_MS) showFreshness("this tab was in the background");
  refresh();
});
refresh();
