// Each section of the page, by its id: a function from the overview and the filter to its contents.

import { bar, dim, element, heading, sparkline, table, tag } from "./elements.js";
import { celsius, duration, milliseconds, number, percent, size } from "./quantities.js";

const TREND_POINTS = 60;
const WARNINGS_SHOWN = 20;
const FAILOVER_SHOWN_S = 600;
const DEVICES_SHOWN = 16;
const TONES = {
  ready: "good",
  running: "accent",
  waiting: "warn",
  loading: "warn",
  draining: "warn",
  drained: "warn",
  down: "bad",
  failed: "bad",
};

let trends = new Map(); // each model's p99, as this tab has seen it

export function noteTrends(models) {
  const longer = (model) => [...(trends.get(model.name) ?? []), model.p99_ms].slice(-TREND_POINTS);
  trends = new Map(models.filter((model) => model.p99_ms !== null).map((model) => [model.name, longer(model)]));
}

export const forgetTrends = () => trends.clear();

const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const downFirst = (nodes) => [...nodes].sort((a, b) => (a.state === "ready") - (b.state === "ready"));
const load = (value) => value !== null && bar(value / 100, `${number(value)}%`);
const memory = (used, total) => (used === null || !total ? size(total) : bar(used / total, size(total, used)));

const isBusy = (device) => device.reserved || device.running || device.replicas.length;
const counted = ({ queue }) => (queue.counted_s === null ? "" : ` in the last ${duration(queue.counted_s)}`);

function tile(title, figure, note, tone = "") {
  return element("div", "tile", dim(title), element("strong", tone, figure), dim(note));
}

function summary({ status }) {
  const { nodes, queue, models } = status;
  const ready = nodes.filter((node) => node.state === "ready");
  const accelerators = nodes
    .flatMap((node) => node.devices.filter((device) => node.state === "ready" || isBusy(device)))
    .filter((device) => device.type !== "cpu");
  const busy = accelerators.filter(isBusy);
  const cores = `${number(sum(ready, (node) => node.cpus))} CPU cores`;
  const ended = `${number(queue.succeeded)} succeeded, ${number(queue.failed)} failed${counted(status)}`;
  const missed = `${number(sum(models, (model) => model.missed))} missed${counted(status)}`;
  const tone = ready.length < nodes.length ? "warn" : "";
  return [
    tile("Nodes ready", `${ready.length} / ${nodes.length}`, `coordinator ${status.coordinator}`, tone),
    tile("Accelerators in use", `${busy.length} / ${accelerators.length}`, `and ${cores}`),
    tile("Tasks running", number(queue.running), ended),
    tile("Tasks waiting", number(queue.waiting), `${number(queue.cancelled)} cancelled${counted(status)}`),
    tile("Inferences a second", number(sum(models, (model) => model.rate_per_s)), missed),
  ];
}

function recovery({ coordinator, epoch, queue }) {
  if (epoch < 2 || queue.counted_s === null || queue.counted_s > FAILOVER_SHOWN_S) return [];
  const when = `${coordinator} took over as coordinator ${duration(queue.counted_s)} ago`;
  return [`${when}. The counts of ended tasks and of requests started again from 0 then.`];
}

function warnings({ status }) {
  const drains = status.nodes
    .filter((node) => node.drain && node.state !== "down")
    .flatMap(({ name, drain }) => [
      ...drain.faults.map((fault) => `${name} fails a health check: ${fault}`),
      ...(drain.waiting_for.length ? [`${name} is draining, and waits for ${drain.waiting_for.join(", ")}`] : []),
    ]);
  const all = [...recovery(status), ...status.warnings, ...drains];
  const more = all.length - WARNINGS_SHOWN;
  const texts = more > 0 ? [...all.slice(0, WARNINGS_SHOWN), `And ${more} more: see \`edgesched status\`.`] : all;
  return texts.map((text) => element("p", "notice", text));
}

function nodes({ status }, filter) {
  const columns = [
    ["Node", (node) => [node.name, node.name === status.coordinator && tag("coordinator", "accent")], "name"],
    ["State", (node) => tag(node.state, TONES[node.state])],
    ["Address", (node) => node.address],
    ["Load", (node) => load(node.cpu_percent)],
    ["Memory", (node) => memory(node.memory_used_bytes, node.memory_bytes)],
    ["Temperature", (node) => celsius(node.temperature_c), "figure"],
    ["Stored", (node) => size(node.stored_bytes), "figure"],
    ["Version", (node) => node.version],
    ["Labels", (node) => Object.entries(node.labels).map((pair) => tag(pair.join("="))), "prose"],
  ];
  const note = `epoch ${status.epoch} · broker ${status.broker} · ledger on ${status.ledger.join(", ") || "none"}`;
  const isFaded = (node) => node.state === "down";
  return [heading("Nodes", note), ...table(downFirst(status.nodes), columns, { filter, isFaded })];
}

function bitstream(device) {
  if (device.board === null) return null;
  if (!device.image) return dim("none loaded");
  const loads = `${number(device.reprogrammings)} ${device.reprogrammings === 1 ? "load" : "loads"}`;
  const kernels = device.image_kernels.map((name) => tag(name, "accent"));
  return [...kernels, dim(`${device.image.slice(0, 8)} · ${loads}`)];
}

function activity(device) {
  if (device.down) return tag("down", "bad");
  const uses = [
    device.running && `${device.running} running`,
    device.queued && `${device.queued} queued`,
    device.cpus_reserved && `${number(device.cpus_reserved, 2)} / ${device.cpus} cores reserved`,
    device.replicas.length && `serves ${device.replicas.join(", ")}`,
  ];
  return uses.filter(Boolean).join(", ") || dim("idle");
}

function reserved(device) {
  const share = Math.max(device.reserved, device.cpus_reserved / device.cpus);
  return !device.down && bar(share, percent(share), "");
}

function devices({ status }, filter) {
  const all = status.nodes
    .flatMap((node) => node.devices.map((device) => ({ ...device, cpus: node.cpus, down: node.state === "down" })))
    .sort((a, b) => (a.type === "cpu") - (b.type === "cpu"));
  const columns = [
    ["Device", (device) => device.id, "name"],
    ["Model", (device) => device.model || device.name, "prose"],
    ["Reserved", reserved],
    ["Load", (device) => load(device.load_percent)],
    ["Memory", (device) => memory(device.memory_used_bytes, device.memory_bytes)],
    ["Temperature", (device) => celsius(device.temperature_c), "figure"],
    ["Resident", (device) => size(device.resident_bytes), "figure"],
    ["Bitstream", bitstream, "prose"],
    ["Tasks", activity],
  ];
  return [heading("Devices"), ...table(all, columns, { filter, isFaded: (device) => device.down })];
}

function place({ devices, node, share }) {
  const more = devices.length - DEVICES_SHOWN;
  const named = devices.slice(0, DEVICES_SHOWN).join(", ") + (more > 0 ? ` and ${number(more)} more` : "");
  return named && share < 1 ? `${percent(share)} of ${named}` : named || node;
}

const taskColumns = (account) => [
  ["Task", (task) => task.id, "name"],
  ["Service", (task) => account === null && task.service],
  ["Account", (task) => task.account],
  ["Runs", (task) => task.name || task.kind],
];

function queue(overview, filter, isSearching) {
  const { tasks, more_tasks, more_found, others_running, others_waiting, account, viewer } = overview;
  const rows = tasks.map((task) => ({ ...task, state: task.state === "running" ? "running" : "waiting" }));
  const columns = [
    ...taskColumns(account),
    ["State", (task) => [tag(task.state, TONES[task.state]), task.allocated === false && tag("unallocated")]],
    ["Age", (task) => duration(task.age_s), "figure"],
    ["Where, or why it waits", (task) => (task.state === "running" ? place(task) : task.reason), "prose"],
  ];
  const others = `${number(others_running)} running and ${number(others_waiting)} waiting`;
  const notes = [
    !filter && more_tasks > 0 && `And ${number(more_tasks)} newer, which the filter finds.`,
    filter && more_found && "More tasks match than are shown: type more.",
    others_running + others_waiting > 0 && `Other services have ${others} in the account ${account}.`,
  ];
  const empty = account === null ? "No task waits or runs." : `No task of ${viewer} waits or runs.`;
  return [
    heading("Queue", account !== null && `only the tasks of ${viewer}`),
    ...table(rows, columns, { filter, empty, isSearching }),
    ...notes.map((note) => note && element("p", "dim", note)),
  ];
}

function failed({ failed, account, viewer }, filter, isSearching) {
  if (!failed.length) return [];
  const rows = failed.map(({ task, ago_s }) => ({ ...task, ago_s }));
  const columns = [
    ...taskColumns(account),
    ["Failed", (task) => `${duration(task.ago_s)} ago`, "figure"],
    ["Where", place],
    ["Cause", ({ error }) => [tag(error.code, "bad"), error.message], "prose"],
  ];
  const scope = account === null ? "" : ` · only the tasks of ${viewer}`;
  return [
    heading("Failed tasks", `the latest; the filter finds those of the last day${scope}`),
    ...table(rows, columns, { filter, isSearching }),
  ];
}

function caps({ max_devices, max_device_hours }) {
  const set = [max_devices !== null && `${max_devices} at once`, max_device_hours !== null && `${max_device_hours} h`];
  return set.filter(Boolean).join(", ");
}

function budgets({ budgets, account, window_s, status }, filter) {
  const hasAccelerators = status.nodes.some((node) => node.devices.some((device) => device.type !== "cpu"));
  const resource = hasAccelerators ? "devices" : "cores";
  const share = (value, text) => bar(value, text, value > 1 ? "warn" : "");
  const held = ({ held, budget }) => share(held && held / budget, `${number(held, 1)} / ${number(budget, 1)}`);
  const columns = [
    ["Account", (row) => row.account, "name"],
    ["Held now / budget", held],
    ["Budget spent", (row) => row.spent !== null && share(row.spent, percent(row.spent))],
    ["Allocated", (row) => duration(row.allocated_s), "figure"],
    ["Unallocated", (row) => duration(row.unallocated_s), "figure"],
    ["Waiting", (row) => number(row.waiting), "figure"],
    ["Caps", caps, "figure"],
  ];
  const scope = account === null ? "" : ` · only the account ${account}`;
  const empty = account === null ? "The policy has no accounts." : "The policy does not list this account.";
  return [
    heading("Budgets", `in ${resource}, over ${duration(window_s)}${scope}`),
    ...table(budgets.filter((row) => row.resource === resource), columns, { filter, empty }),
  ];
}

function models({ status }, filter) {
  const replicas = (model) => model.replicas.map((replica) => tag(replica.device, TONES[replica.state]));
  const trouble = (count) => (count ? element("span", "bad", number(count)) : "0");
  const columns = [
    ["Model", (model) => [model.name, tag(`v${model.version}`)], "name"],
    ["Replicas", (model) => (model.replicas.length ? replicas(model) : tag("none", "bad")), "prose"],
    ["Rate", (model) => `${number(model.rate_per_s, 1)}/s`, "figure"],
    ["p50", (model) => milliseconds(model.p50_ms), "figure"],
    ["p99", (model) => milliseconds(model.p99_ms), "figure"],
    ["p99 trend", (model) => sparkline(trends.get(model.name) ?? [])],
    ["Missed", (model) => trouble(model.missed), "figure"],
    ["Failed", (model) => trouble(model.failed), "figure"],
  ];
  return [
    heading("Inference", `latency of the last minute · missed and failed as callers saw them${counted(status)}`),
    ...table(status.models, columns, { filter, empty: "No model is deployed." }),
  ];
}

function links({ status }, filter) {
  const columns = [
    ["Link", (link) => link.nodes.join(" – "), "name"],
    ["Round trip", (link) => milliseconds(link.rtt_ms), "figure"],
    ["Bandwidth", (link) => (link.bytes_per_s ? `${size(link.bytes_per_s)}/s` : null), "figure"],
  ];
  const slowest = [...status.links].sort((a, b) => b.rtt_ms - a.rtt_ms);
  return [heading("Links", "slowest first"), ...table(slowest, columns, { filter, most: 10, empty: "None yet." })];
}

export const sections = { summary, warnings, nodes, devices, queue, failed, budgets, models, links };
