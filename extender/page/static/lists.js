import { drawPager, make, makePager, update } from "./dom.js";
import { counted, exactSize, fullName, joined, sentence, size } from "./words.js";

// In a guarantee or a ceiling, 0 is an amount like any other.
const stated = ({ memoryMiB, cores }) => joined(", ", memoryMiB !== null && size(memoryMiB), cores !== null && counted(cores, "core"));
const amounts = ({ memoryMiB, cores }) => stated({ memoryMiB, cores: cores || null }) || "none";
const ceilings = (team) => joined("; ", stated(team.ceiling), ...team.otherCeilings) || "none";

function guarantees({ guarantee, modelGuarantees, hasUnclearGuarantee }) {
  const onModels = Object.entries(modelGuarantees).map(([model, own]) => `${stated(own)} on ${model}`);
  return joined("; ", stated(guarantee), ...onModels) || (hasUnclearGuarantee ? "unclear" : "none");
}

function share({ container, memoryMiB, limitMiB, cores }) {
  const limit = limitMiB > memoryMiB && `limit ${exactSize(limitMiB)}`;
  return joined(": ", container, joined(", ", exactSize(memoryMiB), limit, cores && counted(cores, "core")));
}

function demand({ pods, memoryMiB, memoryGpus, cores, unclearPods }) {
  const parts = joined(", ", memoryMiB && size(memoryMiB), memoryGpus && counted(memoryGpus, "GPU"), cores && counted(cores, "core"));
  return joined("; ", pods && `${counted(pods, "pod")}: ${parts}`, unclearPods && `${unclearPods} unclear`) || "none";
}

// By name, each list's title, its columns, and the cells of a row.
const LISTS = {
  gangs: ["Pending gangs", ["Gang", "Members", "Waits for"], (gang) => [
    fullName(gang), joined(", ", `${gang.members} of ${gang.size ?? "?"}`, gang.bound && `${gang.bound} bound`), sentence(gang.cause),
  ]],
  reservations: ["Reservations", ["Pod", "Nodes", "Why"], (each) => [fullName(each), each.nodes.join(", "), each.cause]],
  resizes: ["Pending resizes", ["Pod", "Has", "Asks for", "Why it waits"], (each) => [
    fullName(each), ...[each.has, each.wanted].map((own) => own.map(share).join("; ") || "–"), sentence(each.cause || "it is being written"),
  ]],
  requestedNodes: ["Requested nodes", ["Pool", "Nodes", "For", "State"], (each) => [
    each.pool, `${each.nodes}`, counted(each.pods, "pod"), each.unanswered ? "None has come. Run gpuslice doctor" : "Asked for",
  ]],
  teams: ["Teams", ["Namespace", "Weight", "Guarantee", "Ceiling", "Fair share", "Allocated", "Borrowed", "Pending"], (team) => [
    `${"\u2003".repeat(team.depth)}${team.namespace}`, `${team.weight ?? "–"}`, guarantees(team), ceilings(team),
    ...[team.fairShare, team.allocated, team.borrowed].map(amounts), demand(team.pending),
  ]],
};

export function addLists(parent) {
  for (const [name, [title, columns]] of Object.entries(LISTS)) {
    const top = make("div", "heading", make("h2", "", title), makePager(`${name}Page`, title.toLowerCase()));
    const heading = make("thead", "", make("tr", "", ...columns.map((each) => make("th", "", each))));
    const table = make("div", "panel", make("table", "", heading, make("tbody", "")));
    parent.append(Object.assign(make("section", "", top, table), { id: name, hidden: true }));
  }
}

export function drawLists(lists) {
  for (const [name, [, columns, cellsOf]] of Object.entries(LISTS)) {
    const [section, { items, page, pages }] = [document.getElementById(name), lists[name]];
    const cell = (text, index) => {
      const element = make("td", index ? "" : "name", text);
      // A narrow screen shows a row as lines, each after its column's name.
      element.dataset.column = columns[index];
      return element;
    };
    const across = (text) => Object.assign(make("td", "bad", text), { colSpan: columns.length });
    const rowsOf = (item) => [
      make("tr", "", ...cellsOf(item).map(cell)),
      item.problem && make("tr", "problem", across(`It ${item.problem}`)),
    ];
    section.hidden = !items.length;
    update(section.querySelector("tbody"), ...items.flatMap(rowsOf));
    drawPager(section.querySelector("nav"), page, pages);
  }
}
