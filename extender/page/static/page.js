// Keeps the view in the address, fetches it, and says how old it is.
import { drawPager, makePager, update } from "./dom.js";
import { addLists, drawLists } from "./lists.js";
import { drawNode } from "./nodes.js";
import { drawPending } from "./pending.js";
import { drawAttention, drawTotals } from "./totals.js";
import { duration } from "./words.js";

const REFRESH_MS = 3000;
const AGENTS_MS = 700;
const TIMEOUT_MS = 8000;
const TYPING_MS = 150;
const PENDING_A_PAGE = 20;
const find = (selector) => document.querySelector(selector);
const wanted = () => new URLSearchParams(location.search);
let timer, request, readAt;
let trouble = "";
let isPaused = false;
let isTyping = false;

function whyPaused() {
  if (isPaused) return "Paused.";
  // An update could undo a selection that someone is about to copy.
  return getSelection().isCollapsed ? "" : "Paused while text is selected.";
}

function drawStatus() {
  update(find("#trouble"), trouble && `This is not up to date: ${trouble}`);
  update(find("#paused"), whyPaused());
  update(find("#age"), readAt === undefined ? "No data yet" : `The data is ${duration((Date.now() - readAt) / 1000)} old`);
  update(find("#pause"), isPaused ? "Resume" : "Pause");
  document.body.classList.toggle("stale", !!trouble);
}

function offer(name, values) {
  const select = find(`[name=${name}]`);
  const chosen = wanted().get(name) ?? "";
  const all = [...new Set(["", ...values, chosen])];
  // Replacing the options would close a list that someone has open.
  if (JSON.stringify(all) !== JSON.stringify([...select.options].map((each) => each.value))) {
    select.replaceChildren(...all.map((value) => new Option(value || "all", value)));
    select.value = chosen;
  }
}

function draw(view) {
  const { fleet } = view;
  offer("namespace", fleet.namespaces);
  offer("model", fleet.models);
  find("#remark").hidden = !view.remark;
  update(find("#remark"), view.remark);
  update(find("#totals"), ...drawTotals(fleet, view.waitingCount, wanted().get("namespace")));
  const show = wanted().get("show") ?? "";
  drawAttention(find("#attention"), view, show, addressFor);
  find("main").classList.toggle("focused", !!find("#attention [aria-current]:not([hidden])"));
  drawPending(find("#waiting"), view);
  drawLists(view.lists);
  const nothing = fleet.models.length ? "No GPU matches." : "No agent has reported a GPU. Run gpuslice doctor.";
  update(find("#nodes"), ...(fleet.nodes.length ? fleet.nodes.map(drawNode) : [nothing]));
  for (const pager of document.querySelectorAll("#gpus nav")) drawPager(pager, fleet.page, fleet.pages);
}

async function refresh(isAsked) {
  clearTimeout(timer);
  request?.abort();
  const { signal } = (request = new AbortController());
  let pause = REFRESH_MS;
  try {
    if (isAsked || !(document.hidden || whyPaused())) {
      const query = wanted();
      query.set("pendingSize", PENDING_A_PAGE);
      query.set("hurried", "");
      const response = await fetch(`fleet?${query}`, { signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]) });
      if (!response.ok) throw new Error(await response.text());
      const view = await response.json();
      if (isAsked || !whyPaused()) {
        draw(view);
        readAt = Date.now() - view.ageSeconds * 1000;
      }
      trouble = view.trouble;
      if (view.awaitsAgents) pause = AGENTS_MS;
    }
  } catch (error) {
    if (signal.aborted) return;
    trouble = ["TimeoutError", "TypeError"].includes(error.name) ? "the extender does not answer" : error.message;
  }
  drawStatus();
  timer = setTimeout(refresh, pause);
}

function addressFor(name, value) {
  const view = wanted();
  const isPage = (key) => /page$/i.test(key);
  if (!isPage(name)) [...view.keys()].filter(isPage).forEach((key) => view.delete(key));
  if (value) view.set(name, value);
  else view.delete(name);
  return view.size ? `?${view}` : location.pathname;
}

function choose(name, value) {
  // Back undoes a search as a whole, and not letter by letter.
  history[isTyping && name === "q" ? "replaceState" : "pushState"](null, "", addressFor(name, value));
  isTyping = name === "q";
  clearTimeout(timer);
  request?.abort();
  timer = setTimeout(refresh, isTyping ? TYPING_MS : 0, true);
}

function followAddress() {
  const view = wanted();
  isTyping = false;
  for (const control of document.querySelectorAll("main [name]")) control.value = view.get(control.name) ?? "";
  refresh(true);
}

addLists(find("#lists"));
find("#waiting h2").after(makePager("pendingPage", "pods"));
find("#gpus h2").after(makePager("page", "nodes"));
find("#gpus").append(Object.assign(makePager("page", "nodes"), { ariaLabel: "Pages of nodes, again" }));
find("#attention").addEventListener("click", (event) => {
  const { show } = event.target.dataset;
  // With one of these keys, the browser opens the link elsewhere.
  if (show === undefined || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  choose("show", show);
});
find("main").addEventListener("input", ({ target }) => choose(target.name, target.value));
find("main").addEventListener("click", ({ target }) => {
  const pager = target.closest("nav");
  if (!pager || !target.value || target.ariaDisabled === "true") return;
  choose(pager.dataset.key, Number(pager.dataset.page) + Number(target.value));
  const section = pager.closest("section");
  section.querySelector(".panel")?.scrollTo(0, 0);
  section.scrollIntoView();
});
find("[name=q]").addEventListener("change", () => (isTyping = false));
find("#filters").addEventListener("submit", (event) => event.preventDefault());
find("#pause").addEventListener("click", () => {
  isPaused = !isPaused;
  refresh();
});
document.addEventListener("selectionchange", drawStatus);
document.addEventListener("visibilitychange", () => refresh());
addEventListener("popstate", followAddress);
setInterval(drawStatus, 1000);
followAddress();
