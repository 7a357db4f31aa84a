import { make } from "./dom.js";
import { counted, percent, size, sum } from "./words.js";

export function drawTotals({ totals, nodes, pages }, pendingCount, namespace) {
  const measured = nodes
    .flatMap((node) => node.cards.flatMap((gpu) => gpu.tenants ?? []))
    .filter((each) => each.usedMiB !== undefined && each.matches && !each.spareMiB);
  const [used, allocated] = [sum(measured, "usedMiB"), sum(measured, "memoryMiB")];
  const closed = totals.closed ? `, ${totals.closed} closed` : "";
  const byClaim = totals.largestFitByClaim ? `; ${size(totals.largestFitByClaim)} by claim` : "";
  const tiles = [
    ["GPUs", totals.cards.toLocaleString("en"), `on ${counted(totals.nodes, "node")}${closed}`],
    ["Memory allocated", percent(totals.booked, totals.capacity), `${size(totals.booked)} of ${size(totals.capacity)}`],
    [
      pages > 1 ? "Of that in use, on this page" : "Of that in use",
      allocated ? percent(used, allocated) : "–",
      allocated ? `${size(used)} of ${size(allocated)}` : "nothing measured",
    ],
    ["Largest that fits", size(totals.largestFit), `on one GPU${namespace ? `, for ${namespace}` : ""}${byClaim}`],
    ["Pending", pendingCount.toLocaleString("en"), pendingCount === 1 ? "pod" : "pods"],
  ];
  return tiles.map(([title, figure, note]) =>
    make("div", "", make("dt", "", title), make("dd", "", figure), make("dd", "soft", note)));
}
