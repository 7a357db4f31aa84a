import { drawPager, make, update } from "./dom.js";
import { age, counted, fullName, joined, sentence, size } from "./words.js";

function shortfall({ node, gpu, freeMiB, shortMiB, shortCores, other }) {
  const amounts = joined(" and ", shortMiB && size(shortMiB), shortCores && `${shortCores}% of cores`);
  return joined("; ", `${gpu} of ${node} has ${size(freeMiB)} free`, amounts && `it is short of ${amounts}`, other);
}

function drawPod(pod, common) {
  const why = pod.why;
  const lines = !why ? [["Note", "The pod could not be read"]] : [
    ["In the way", why.obstacles.map((each) => each.text).join("; ")],
    ["Nearest", why.nearest.length && shortfall(why.nearest[0])],
    ["It would fit if you", why.changes.join("; or ")],
    [why.changes.length ? "Or else it waits for" : "It waits for", why.waitsFor],
    ["There is room on", why.fitsOn.join(", ")],
    ["Autoscaling", why.nodeRequest?.message],
    ["The scheduler says", pod.scheduler],
    ["Note", why.remarks.filter((each) => !common.includes(each)).join(". ")],
  ];
  const gang = pod.members && `gang, ${counted(pod.members, "member")} pending`;
  const asks = why?.asks.length && `${gang ? "one " : ""}asks for ${why.asks.join("; ")}`;
  return make(
    "li", "",
    make("div", "", make("p", "name", fullName(pod)), make("p", "soft", sentence(joined(" · ", gang, asks, `pending for ${age(pod.since)}`)))),
    make("div", "", ...lines.map(([title, text]) => text && make("p", "", make("span", "soft", `${title}: `), text))),
  );
}

export function drawPending(section, { waiting, waitingPage, waitingPages }) {
  const remarks = waiting.map((pod) => pod.why?.remarks ?? []);
  const common = waiting.length > 1 ? remarks[0].filter((text) => remarks.every((own) => own.includes(text))) : [];
  section.hidden = !waiting.length;
  update(section.querySelector("ul"), ...waiting.map((pod) => drawPod(pod, common)));
  update(section.querySelector(":scope > p"), common.join(". "));
  drawPager(section.querySelector("nav"), waitingPage, waitingPages);
}
