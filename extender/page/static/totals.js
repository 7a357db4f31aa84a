import { make, update } from "./dom.js";
import { counted, duration, joined, percent, size } from "./words.js";

const NOTABLY_OLD_SECONDS = 30;
// By its name in the address and in the totals, what each count is called.
const COUNTS = {
  bursting: (count) => counted(count, "bursting pod"),
  idle: (count) => counted(count, "idle pod"),
  underused: (count) => `${counted(count, "pod")} using under 20% of ${count === 1 ? "its" : "their"} share`,
  closed: (count) => counted(count, "closed or unhealthy GPU"),
};

export function drawAttention(section, { fleet, coverage }, chosen, addressFor) {
  for (const link of section.querySelectorAll("a")) {
    const { show } = link.dataset;
    const count = fleet.totals[show];
    if (show) update(link, COUNTS[show](count));
    link.href = addressFor("show", show);
    link.hidden = !(show || chosen);
    link.className = count ? "warn" : "soft";
    link.ariaCurrent = show === chosen ? "true" : null;
  }
  const { nodes, measured, ageSeconds } = coverage;
  update(section.querySelector("p"), joined(
    " ",
    measured < nodes && `Use is known on ${measured.toLocaleString("en")} of the ${counted(nodes, "node")} with pods.`,
    ageSeconds >= NOTABLY_OLD_SECONDS && `The oldest reading is ${duration(ageSeconds)} old.`,
  ));
}

export function drawTotals({ totals }, pendingCount, namespace) {
  const { used, measured, burst } = totals;
  const closed = totals.closed ? `, ${totals.closed.toLocaleString("en")} closed` : "";
  const byClaim = totals.largestFitByClaim ? `; ${size(totals.largestFitByClaim)} by claim` : "";
  const tiles = [
    ["GPUs", totals.cards.toLocaleString("en"), `on ${counted(totals.nodes, "node")}${closed}`],
    ["Memory allocated", percent(totals.booked, totals.capacity), `${size(totals.booked)} of ${size(totals.capacity)}`],
    [
      "Of that in use",
      measured ? percent(used, measured) : "–",
      measured ? joined(", and ", `${size(used)} of ${size(measured)}`, burst && `${size(burst)} above the shares`) : "nothing measured",
    ],
    ["Largest that fits", size(totals.largestFit), `on one GPU${namespace ? `, for ${namespace}` : ""}${byClaim}`],
    ["Pending", pendingCount.toLocaleString("en"), pendingCount === 1 ? "pod" : "pods"],
  ];
  return tiles.map(([title, figure, note]) =>
    make("div", "", make("dt", "", title), make("dd", "", figure), make("dd", "soft", note)));
}
