import { drawPager, make, update } from "./dom.js";
import { counted, fullName, joined, sentence, size } from "./words.js";

function amounts({ memoryMiB, cores }) {
  return joined(", ", memoryMiB !== null && size(memoryMiB), cores && counted(cores, "core")) || "none";
}

function guarantees({ guarantee, modelGuarantees }) {
  const onModels = Object.entries(modelGuarantees).map(([model, own]) => `${amounts(own)} on ${model}`);
  return joined("; ", amounts(guarantee) !== "none" && amounts(guarantee), ...onModels) || "none";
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
    fullName(each), amounts(each.has), each.wanted ? amounts(each.wanted) : "–", sentence(each.cause || "it is being written"),
  ]],
  requestedNodes: ["Requested nodes", ["Pool", "Nodes", "For", "State"], (each) => [
    each.pool, `${each.nodes}`, counted(each.pods, "pod"), each.unanswered ? "None has come. Run gpuslice doctor" : "Asked for",
  ]],
  teams: ["Teams", ["Namespace", "Weight", "Guarantee", "Ceiling", "Fair share", "Allocated", "Borrowed", "Pending"], (team) => [
    `${"\u2003".repeat(team.depth)}${team.namespace}`, `${team.weight ?? "–"}`, guarantees(team),
    ...[team.ceiling, team.fairShare, team.allocated, team.borrowed].map(amounts), demand(team.pending),
  ]],
};

export function addLists(parent, pager) {
  for (const [name, [title, columns]] of Object.entries(LISTS)) {
    const own = Object.assign(pager.cloneNode(true), { ariaLabel: `Pages of ${title.toLowerCase()}` });
    own.dataset.key = `${name}Page`;
    const heading = make("thead", "", make("tr", "", ...columns.map((each) => make("th", "", each))));
    const table = make("div", "panel", make("table", "", heading, make("tbody", "")));
    parent.append(Object.assign(make("section", "", make("h2", "", title), table, own), { id: name, hidden: true }));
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
    section.hidden = !items.length;
    update(section.querySelector("tbody"), ...items.map((item) => make("tr", "", ...cellsOf(item).map(cell))));
    drawPager(section.querySelector("nav"), page, pages);
  }
}
