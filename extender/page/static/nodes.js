import { make } from "./dom.js";
import { age, counted, fullName, joined, sentence, size, sum } from "./words.js";

const HUES = [212, 158, 282, 188, 84, 250];

function sized(element, part, whole) {
  element.style.width = `${Math.min(100, (100 * part) / whole)}%`;
  return element;
}

const burstOf = (pod) => (pod.spareMiB ? 0 : Math.max(0, (pod.usedMiB ?? 0) - pod.memoryMiB));

function drawPod(pod, index, gpu) {
  const isMeasured = pod.usedMiB !== undefined;
  const most = size(pod.memoryMiB || pod.spareMiB);
  const amounts = isMeasured ? `${size(pod.usedMiB)} of ${most}` : most;
  const cores = pod.cores && !pod.exclusive && `${pod.cores}% cores`;
  const used = isMeasured && sized(make("div", "used"), pod.usedMiB, pod.memoryMiB);
  const share = sized(make("div", pod.matches ? "allocated" : "other", pod.matches && used), pod.memoryMiB, gpu.memoryMiB);
  const isOver = pod.marks.some((mark) => mark.level === "bad");
  const beyond = burstOf(pod) && sized(make("div", isOver ? "over" : "burst"), burstOf(pod), gpu.memoryMiB);
  const line = make(
    "li", "row", make("i", "used"), make("span", "name", fullName(pod)),
    ...pod.marks.map((mark) => make("span", mark.level, mark.text)),
    pod.pods.length && make("span", "soft", `of ${pod.pods.join(", ")}`),
    make("span", "soft", joined(" · ", amounts, cores)),
  );
  for (const element of [share, line]) element.style.setProperty("--hue", HUES[index % HUES.length]);
  return { parts: pod.memoryMiB ? [share, beyond] : [], line: pod.matches && line };
}

function roomOf(gpu, pods) {
  if (pods.some((each) => each.exclusive)) return `Exclusive, ${size(gpu.memoryMiB)}`;
  return gpu.freeMiB ? `${size(gpu.freeMiB)} free of ${size(gpu.memoryMiB)}` : `Full, ${size(gpu.memoryMiB)}`;
}

function drawGpu(gpu, showsModel, nodeState) {
  const pods = gpu.tenants ?? [];
  const drawn = pods.map((pod, index) => drawPod(pod, index, gpu));
  const others = pods.filter((each) => !each.matches && each.memoryMiB);
  const burst = pods.reduce((total, pod) => total + burstOf(pod), 0);
  const spare = pods.reduce((total, each) => total + (each.spareMiB ?? 0), 0);
  // Until a share leaves some unused, what is spare is just what is free.
  const showsSpare = spare || gpu.spareMiB > gpu.freeMiB;
  // A tenant gets the other namespaces as one sum, which has no name.
  const shares = others.reduce((total, each) => total + (each.name ? 1 : each.containers ?? 1), 0);
  const outside = gpu.outsideMiB && sized(make("div", "outside"), gpu.outsideMiB, gpu.memoryMiB);
  const isOwnState = gpu.state && !nodeState.includes(gpu.state);
  const isBounded = !gpu.state && gpu.fitsMiB < gpu.freeMiB && !pods.some((each) => each.exclusive);
  const lines = drawn.map((each) => each.line).filter(Boolean);
  return make(
    "div", gpu.state ? "gpu closed" : "gpu",
    make("div", "row", make("span", "name", joined(" · ", gpu.id, showsModel && gpu.model)), make("span", "", roomOf(gpu, pods))),
    make("div", "bar", ...drawn.flatMap((each) => each.parts), outside),
    isOwnState && make("p", gpu.healthy === false ? "bad" : "warn", sentence(gpu.state)),
    isBounded && make("p", "soft", gpu.fitsMiB ? `At most ${size(gpu.fitsMiB)} fits` : "No further pod fits"),
    lines.length && make("ul", "", ...lines),
    others.length && make("p", "soft", `${counted(shares, "other share")}, ${size(sum(others, "memoryMiB"))}`),
    burst && make("p", "soft", `${size(burst)} above the shares`),
    showsSpare && make("p", "soft spare", joined(", ", spare && `${size(spare)} with spare pods`, `${size(gpu.spareMiB ?? 0)} to spare`)),
    gpu.outsideMiB && make("p", "soft", `${size(gpu.outsideMiB)} unmanaged`),
  );
}

function drawSelftest({ outcome, time, failures }) {
  const text = joined(" ", `Self-test ${outcome}`, time && `${age(time)} ago`);
  return make("span", outcome === "failed" ? "bad" : "", joined(": ", text, failures.join(", ")));
}

export function drawNode(node) {
  const gpus = node.cards;
  const models = Object.entries(node.models);
  const isInPart = gpus.length < models.reduce((total, [, count]) => total + count, 0);
  const hardware = models.map(([model, count]) => `${count} × ${model}`).join(", ");
  const about = joined(" · ", hardware, node.mode === "dra" && "claims", isInPart && `${gpus.length} shown`);
  const state = [`closed: ${node.problem}`, node.unschedulable];
  return make(
    "article", "node",
    make("h3", "", node.name),
    make("p", "row soft", make("span", "about", about), drawSelftest(node.selftest)),
    node.problem && make("p", "bad", `Takes no pods: ${node.problem}`),
    node.unschedulable && make("p", "warn", sentence(node.unschedulable)),
    ...gpus.map((gpu) => drawGpu(gpu, models.length > 1, state)),
  );
}
