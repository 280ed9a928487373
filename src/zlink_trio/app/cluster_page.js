// Ids come from the application's users, so everything is put in the page as text.
const PERIOD_MS = 1000;
const PATIENCE_MS = 5000;
const HISTORY = 60;
const MAX_ROWS = 100;
const KINDS = { user: "room", instance: "instance", entry: "entry", actor: "actor" };
const TONES = { serving: "good", silent: "bad", frozen: "bad", error: "bad" };

const byId = (id) => document.getElementById(id);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
let nodes = [];
let history = new Map();
let paused = false;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const span = (className, text) => element("span", className, text);
const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
const backlog = (count) => span(count ? "warn" : "", number(count));
const shortName = (id) => id.replace(/(-[0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/, "$1");

function number(value) {
  if (value == null) return "–";
  if (value >= 100_000) return compact.format(value);
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([n]) => seconds >= n) ?? [1, "s"];
  return `${Math.floor(seconds / size)}\u00a0${unit}`;
}

const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);
const rate = (items) => (items.some((item) => item.rate != null) ? sum(items, "rate") : null);

function totals(some) {
  const types = some.flatMap((node) => node.types);
  const count = (...kinds) => sum(types.filter((type) => kinds.includes(type.kind)), "count");
  return {
    Spots: count("user", "instance"),
    Actors: count("actor"),
    Sessions: sum(some, "sessions"),
    Queued: sum(types, "queued"),
    "Turns/s": rate(some),
  };
}

const clusterTotals = () => ({ Nodes: nodes.length, ...totals(nodes) });

function remember() {
  const latest = [...Object.entries(clusterTotals()), ...nodes.map((n) => [`/${n.id}`, n.rate])];
  history = new Map(
    latest.map(([key, value]) => {
      const values = [...(history.get(key) ?? []), value];
      return [key, values.filter((known) => known != null).slice(-HISTORY)];
    }),
  );
}

function sparkline(key) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const values = history.get(key);
  const top = 1.25 * Math.max(1, ...values);
  const step = 100 / Math.max(1, values.length - 1);
  const points = values.map((value, index) => `${index * step},${29 - (26 * value) / top}`).join(" ");
  const [chart, area, line] = ["svg", "polygon", "polyline"].map(make);
  chart.setAttribute("viewBox", "0 0 100 30");
  chart.setAttribute("preserveAspectRatio", "none");
  chart.setAttribute("aria-hidden", "true");
  if (values.length > 1) {
    area.setAttribute("points", `0,30 ${points} 100,30`);
    line.setAttribute("points", points);
  }
  chart.append(area, line);
  return chart;
}

function figure([name, value]) {
  return element("div", "", element("div", "label", name), element("div", "value", number(value)));
}

function named(id) {
  return Object.assign(span("id", shortName(id)), { title: id });
}

function nodeCard(node) {
  const title = element("div", "", named(node.id));
  if (node.here) title.append(span("badge", "this one"));
  title.append(span(`badge ${TONES[node.state] ?? "warn"}`, node.state));
  const card = element("div", "card node", title);
  if (!node.meshes) {
    card.append(element("p", "note", "It did not answer, and is left out of the totals."));
    return card;
  }
  const meshes = Object.entries(node.meshes).map(([name, at]) => `${name} ${at ?? ""}`.trim());
  const about = [...meshes, `v${node.version}`, `up ${duration(node.uptime)}`].join(" · ");
  const figures = element("div", "figures", ...Object.entries(totals([node])).map(figure));
  card.append(element("div", "label", about), figures, sparkline(`/${node.id}`));
  return card;
}

function spotRow(spot) {
  const name = element("span", "", spot.kind === "entry" ? named(spot.id) : span("id", spot.id));
  if (spot.locked) name.append(span("badge", "locked"));
  const seats = spot.seats == null ? "" : ` / ${number(spot.seats)}`;
  const members = spot.kind === "instance" ? "" : number(spot.members) + seats;
  return row(name, spot.type, named(spot.node), members, backlog(spot.queued), number(spot.rate));
}

function showSpots() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const spots = nodes
    .flatMap((node) => node.spots.map((spot) => ({ ...spot, node: node.id })))
    .filter((spot) => spot.kind !== "entry" || spot.members || spot.queued || spot.rate)
    .filter((spot) => [spot.id, spot.type, spot.node].some((t) => t.toLowerCase().includes(wanted)))
    .sort((a, b) => b.queued - a.queued || b.rate - a.rate || b.members - a.members || a.id.localeCompare(b.id))
    .slice(0, MAX_ROWS);
  byId("spots").replaceChildren(...spots.map(spotRow));
  const shown = spots.filter((spot) => spot.kind !== "entry").length;
  const live = totals(nodes).Spots;
  byId("spots-note").textContent = !live
    ? "No Spot is live."
    : `${number(shown)} of ${number(live)} live Spots. Each node reports its busiest.`;
}

function showTypes() {
  const groups = new Map();
  for (const type of nodes.flatMap((node) => node.types)) {
    const key = `${type.kind} ${type.type}`;
    groups.set(key, [...(groups.get(key) ?? []), type]);
  }
  const rows = [...groups.keys()].sort().reverse().map((key) => {
    const group = groups.get(key);
    const figures = [number(sum(group, "count")), backlog(sum(group, "queued")), number(rate(group))];
    return row(span("id", group[0].type), KINDS[group[0].kind], ...figures);
  });
  byId("types").replaceChildren(...rows);
}

function show() {
  const tile = (entry) => element("div", "card", figure(entry), sparkline(entry[0]));
  byId("totals").replaceChildren(...Object.entries(clusterTotals()).map(tile));
  byId("nodes").replaceChildren(...nodes.map(nodeCard));
  showSpots();
  showTypes();
}

function setStatus(text, tone) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").className = `badge ${tone}`;
  document.querySelector("main").classList.toggle("stale", tone === "bad");
}

async function refresh() {
  // The page's own address and query, so that a proxy's prefix and a guard's token both carry over.
  const url = new URL(location.origin + location.pathname + location.search);
  url.searchParams.set("json", "");
  let problem = "no answer";
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    problem = `HTTP ${response.status}`;
    if (!response.ok) throw new Error(problem);
    const answer = await response.json();
    if (paused) return;
    nodes = answer.nodes;
  } catch {
    if (!paused) setStatus(`${problem}, retrying`, "bad");
    return;
  }
  remember();
  show();
  setStatus("live", "good");
}

byId("filter").addEventListener("input", showSpots);
byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  setStatus(paused ? "paused" : "connecting", "");
});

while (true) {
  if (!paused && !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
