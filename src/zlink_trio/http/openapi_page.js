"use strict";
// Everything from the document or a response enters the page as a text node, never as markup.

const SHOWN_CHARACTERS = 200_000;
const SAMPLES = {
  "date-time": "2030-01-31T12:00:00Z", date: "2030-01-31", time: "12:00:00Z", byte: "",
  uuid: "00000000-0000-4000-8000-000000000000", int64: "0", decimal: "0.00",
};
const NOTES = {
  default: "default", minimum: "≥", maximum: "≤", exclusiveMinimum: ">", exclusiveMaximum: "<",
  minLength: "length ≥", maxLength: "length ≤", minItems: "items ≥", maxItems: "items ≤",
};
const byId = (id) => document.getElementById(id);
let api;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const span = (className, text) => element("span", { className }, text);
const badge = (kind, text) => span(`badge ${kind}`, text);
const card = (title, ...children) =>
  element("section", { className: "card" }, element("h3", {}, title), ...children);

function resolved(schema) {
  if (!schema.$ref) return schema;
  const [, , group, name] = schema.$ref.split("/");
  return api.components[group][name];
}

function typeName(schema) {
  if (schema.$ref) return resolved(schema).title;
  if (schema.anyOf) return schema.anyOf.map(typeName).join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(typeName).join(", ")}]`;
  if (schema.items) return `array of ${typeName(schema.items)}`;
  if (schema.additionalProperties) return `map of ${typeName(schema.additionalProperties)}`;
  return schema.format ? `${schema.type} (${schema.format})` : schema.type ?? "any";
}

const notes = (schema) => Object.keys(NOTES).filter((key) => key in schema)
  .map((key) => `${NOTES[key]} ${JSON.stringify(schema[key])}`).join(", ");

function objectsIn(schema) {
  if (resolved(schema).properties) return [resolved(schema)];
  const inner = schema.anyOf ?? schema.prefixItems ?? [schema.items ?? schema.additionalProperties];
  return inner.filter(Boolean).flatMap(objectsIn);
}

// Nested classes unfold on demand, because a class may contain itself.
function fieldRows(schema) {
  return objectsIn(schema).flatMap((object, _, all) => [
    element("div", { className: "quiet" }, all.length > 1 && `${object.title} `, object.description),
    ...Object.entries(object.properties).map(([name, field]) => {
      const line = [
        element("b", {}, name), span("type", typeName(field)),
        object.required?.includes(name) && span("required", "required"), span("quiet", notes(field)),
      ];
      if (!objectsIn(field).length) return element("div", { className: "field" }, line);
      const row = element("details", { className: "field" }, element("summary", {}, line));
      row.addEventListener("toggle", () => row.append(...fieldRows(field)), { once: true });
      return row;
    }),
  ]);
}

function sample(schema, inside = []) {
  if ("default" in schema) return schema.default;
  if (inside.includes(schema.$ref) || inside.length > 4) return undefined;
  if (schema.$ref) return sample(resolved(schema), [...inside, schema.$ref]);
  if (schema.enum) return schema.enum[0];
  if (schema.anyOf) return schema.anyOf.map((s) => sample(s, inside)).find((v) => v !== undefined);
  switch (schema.type) {
    case "object":
      return Object.fromEntries(
        Object.entries(schema.properties ?? {}).map(([name, s]) => [name, sample(s, inside)]));
    case "array":
      return (schema.prefixItems ?? (schema.items ? [schema.items] : []))
        .map((s) => sample(s, inside)).filter((value) => value !== undefined);
    case "string": return SAMPLES[schema.format] ?? "text";
    case "integer": case "number": return schema.minimum ?? (schema.exclusiveMinimum ?? -1) + 1;
    case "boolean": return false;
    default: return null;
  }
}

// Indents JSON without parsing it, which would round integers past 2**53.
function indented(json) {
  let depth = 0;
  const newline = () => "\n" + "  ".repeat(Math.max(0, Math.min(depth, 40)));
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + newline();
    if (token === "}" || token === "]") return depth--, newline() + token;
    return token === "," ? token + newline() : token === ":" ? ": " : token.trim();
  });
}

function parameterInput({ name, schema, required, in: place }) {
  const options = schema.type === "boolean" ? [true, false] : schema.enum;
  const control = options
    ? element("select", {}, ["", ...options].map((value) => element("option", {}, String(value))))
    : schema.type === "array"
      ? element("textarea", { rows: 2, placeholder: "one value on each line" })
      : element("input", { placeholder: String(schema.default ?? ""), autocomplete: "off" });
  Object.assign(control, { required, name: `${place}:${name}` });
  const about = [place, typeName(schema), required && "required", notes(schema)];
  return element("label", {}, element("b", {}, name), about.filter(Boolean).join(" · "), control);
}

function requestOf(route, form) {
  const typed = new FormData(form);
  const query = new URLSearchParams();
  for (const { name, schema, in: place } of route.parameters ?? []) {
    const text = place === "query" ? typed.get(`query:${name}`) : "";
    const values = schema.type === "array" ? text.split(/\r?\n/) : [text];
    values.filter(Boolean).forEach((value) => query.append(name, value));
  }
  const path = route.path.slice(1)
    .replace(/\{(.*?)\}/g, (_, name) => encodeURIComponent(typed.get(`path:${name}`)));
  const url = new URL(document.body.dataset.root + path, location.href);
  url.search = query;
  const body = typed.get("body") || undefined;
  const headers = new Headers(body && { "Content-Type": Object.keys(route.requestBody.content)[0] });
  for (const line of byId("headers").value.split("\n").filter((text) => text.trim())) {
    const [, name, value] = line.match(/^([^:]+):(.*)$/) ?? [];
    if (!name) throw new Error(`A header needs the form "Name: value", not "${line}"`);
    headers.set(name.trim(), value);
  }
  return { url, method: route.method.toUpperCase(), headers, body };
}

function curlOf({ url, method, headers, body }) {
  const quoted = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;
  return [
    `curl -X ${method} ${quoted(url)}`,
    ...[...headers].map(([name, value]) => `-H ${quoted(`${name}: ${value}`)}`),
    ...(body ? [`--data-raw ${quoted(body)}`] : []),
  ].join(" \\\n  ");
}

async function exchange(route, form) {
  const request = requestOf(route, form);
  const started = performance.now();
  const response = await fetch(request.url, { ...request, cache: "no-store" });
  const text = await response.text();
  const shown = text.slice(0, SHOWN_CHARACTERS) + (text.length > SHOWN_CHARACTERS ? "…" : "");
  const isJson = response.headers.get("content-type")?.includes("json");
  const folded = (title, content) =>
    element("details", {}, element("summary", {}, title), element("pre", {}, content));
  return [
    badge(response.ok ? "good" : "bad", `${response.status} ${response.statusText}`),
    span("quiet", ` ${Math.round(performance.now() - started)} ms`),
    text && element("pre", { id: "reply" }, isJson ? indented(shown) : shown),
    folded("Response headers", [...response.headers].map((pair) => pair.join(": ")).join("\n")),
    folded("As a curl command", curlOf(request)),
  ];
}

function tryOut(route, bodySchema) {
  const example = bodySchema ? JSON.stringify(sample(bodySchema), null, 2) : "";
  const rows = Math.min(18, Math.max(4, example.split("\n").length));
  const button = element("button", {}, "Send");
  const result = element("div", { id: "result", ariaLive: "polite" });
  const form = element("form", {}, (route.parameters ?? []).map(parameterInput),
    route.requestBody && element("label", {}, element("b", {}, "body"),
      Object.keys(route.requestBody.content)[0],
      element("textarea", { name: "body", value: example, rows, spellcheck: false })),
    button);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    button.disabled = true;
    const parts = await exchange(route, form).catch((error) =>
      [badge("bad", "Failed"), element("pre", { id: "reply" }, error.message)]);
    result.replaceChildren(card("Response", parts));
    button.disabled = false;
  });
  return element("div", {}, card("Try it", form), result);
}

function show(route) {
  const jsonOf = (part) => part?.content?.["application/json"]?.schema;
  const described = (schema) =>
    schema ? [element("p", { className: "type" }, typeName(schema)), ...fieldRows(schema)] : [];
  const body = jsonOf(route.requestBody);
  const replies = Object.entries(route.responses).filter(([status]) => status !== "5XX")
    .map(([status, reply]) => card(status === "4XX" ? "Errors" : `Reply: ${status}`,
      span("quiet", resolved(reply).description), described(jsonOf(resolved(reply)))));
  byId("main").replaceChildren(
    element("h2", {}, badge(route.method, route.method.toUpperCase()), route.path),
    element("p", { className: "prose" }, [route.summary, route.description].join("\n\n").trim()),
    element("div", { className: "columns" }, tryOut(route, body),
      element("div", {}, body && card("Request body", described(body)), replies)));
}

async function start() {
  const response = await fetch(byId("document").href);
  if (!response.ok) throw new Error(`status ${response.status}`);
  api = await response.json();
  byId("version").textContent = api.info.version;
  const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({
      ...operation, path, method,
      link: element("a", { href: `#${encodeURIComponent(operation.operationId)}` },
        badge(method, method.toUpperCase()), " ", path),
    })));
  if (!routes.length) return byId("main").replaceChildren("This API has no routes.");
  byId("routes").append(...routes.map((route) => route.link));
  byId("filter").addEventListener("input", ({ target }) => routes.forEach(({ link, summary }) => {
    link.hidden = !`${link.textContent} ${summary ?? ""}`.toLowerCase()
      .includes(target.value.trim().toLowerCase());
  }));
  const follow = () => {
    const chosen = routes.find((route) => route.link.hash === location.hash) ?? routes[0];
    routes.forEach((route) => route.link.setAttribute("aria-current", route === chosen));
    show(chosen);
  };
  addEventListener("hashchange", follow);
  follow();
}

start().catch((error) =>
  byId("main").replaceChildren(`The OpenAPI document could not be loaded: ${error.message}`));
