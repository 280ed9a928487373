// Draws what the server pushes; the rules are all on the server. Names reach the page only
// through textContent, so they stay text.
import { connect } from "/zlink.js";

const $ = (selector, within = document) => within.querySelector(selector);
const clone = (id) => $(`#${id}`).content.cloneNode(true);
const pick = (words) => words[Math.floor(Math.random() * words.length)];
const roomId = new URLSearchParams(location.search).get("game");

// The token is who you are. It is kept per tab, so a reload keeps your seat and a new tab does not.
const token = (sessionStorage[`token ${roomId}`] ??= Array.from(
  crypto.getRandomValues(new Uint8Array(16)),
  (byte) => byte.toString(16).padStart(2, "0"),
).join(""));
$("#name").value = sessionStorage.name ??= [
  pick(["Brave", "Calm", "Clever", "Lucky", "Merry", "Nimble", "Quiet", "Swift"]),
  pick(["Badger", "Falcon", "Fox", "Heron", "Lynx", "Otter", "Panda", "Wren"]),
].join(" ");

let client, game, myMark, turnEnds, toastTimer;

function show(id) {
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== id;
}

function toast(error) {
  $("#toast").textContent = error.message ?? error;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), 3000);
}

function finish(text) {
  $("#notice h1").textContent = text;
  show("notice");
  client?.close();
}

// ---- The lobby ----

function drawLobby({ games }) {
  $("#games").replaceChildren(...games.map(gameCard));
  show("lobby");
}

function gameCard({ roomId, name, phase, board, seats }) {
  const card = clone("card");
  $("a", card).href = `/?game=${encodeURIComponent(roomId)}`;
  $("a", card).dataset.phase = phase;
  $(".title", card).textContent = name;
  $(".players", card).textContent = seats.map((seat) => seat.name).join(" vs ") || "Two seats free";
  $(".tag", card).textContent = { waiting: "Join", playing: "Watch", over: "Finished" }[phase];
  for (const mark of board) {
    const cell = $(".mini", card).appendChild(document.createElement("span"));
    if (mark) cell.append(clone(`mark-${mark}`));
  }
  return card;
}

$("#create").onsubmit = async (event) => {
  event.preventDefault();
  try {
    const response = await fetch("/games", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({
        gameName: $("#title").value.trim() || `${sessionStorage.name}'s game`,
      }),
    });
    if (!response.ok) throw new Error(`No game was created (${response.statusText}).`);
    location.href = `/?game=${encodeURIComponent((await response.json()).roomId)}`;
  } catch (error) {
    toast(error);
  }
};

// ---- The game ----

const cells = Array.from({ length: 9 }, (_, cell) => {
  const button = $("#board").appendChild(document.createElement("button"));
  button.className = "cell";
  button.onclick = () => client.request("Place", { cell }).catch(toast);
  return button;
});
const seats = [...document.querySelectorAll(".seat")];
for (const seat of seats) {
  seat.append(clone("seat"));
  $(".badge", seat).append(clone(`mark-${seat.dataset.mark}`));
}

function drawGame(view) {
  if (view.revision < game?.revision) return;
  if (view.phase === "closed") return finish("This game has closed");
  game = view;
  turnEnds = performance.now() + 1000 * game.secondsLeft;
  document.title = $("#game-name").textContent = game.name;
  $("#status").textContent = headline();
  $("#status").dataset.mark = game.turn ?? game.winner ?? "";
  $("#watchers").textContent = game.watchers ? `${game.watchers} watching` : "";
  $("#rematch").hidden = !myMark || game.phase !== "over";
  drawBoard();
  drawSeats();
  show("game");
}

function headline() {
  const nameOf = (mark) => game.seats.find((seat) => seat.mark === mark).name;
  if (game.phase === "waiting") return "Send the link to your opponent";
  if (game.turn) return game.turn === myMark ? "Your turn" : `${nameOf(game.turn)} is thinking`;
  if (!game.winner) return "A draw";
  const verdict = game.winner === myMark ? "You win" : `${nameOf(game.winner)} wins`;
  return game.line.length ? verdict : `${verdict} on time`;
}

function drawBoard() {
  const { board, line, turn, winner } = game;
  $("#board").dataset.mark = myMark ?? "";
  cells.forEach((cell, index) => {
    const mark = board[index];
    if (!mark) cell.replaceChildren();
    else if ($(".mark", cell)?.dataset.mark !== mark) cell.replaceChildren(clone(`mark-${mark}`));
    cell.disabled = Boolean(mark) || !turn || turn !== myMark;
    cell.ariaLabel = `Cell ${index + 1}: ${mark ?? "empty"}`;
    cell.classList.toggle("faded", line.length > 0 && !line.includes(index));
  });
  const centres = line.map((index) => `${(index % 3) + 0.5} ${Math.floor(index / 3) + 0.5}`);
  $("#line path").setAttribute("d", line.length ? `M${centres.join(" ")}` : "");
  if (line.length) $("#line").dataset.mark = winner;
  else delete $("#line").dataset.mark;
}

function drawSeats() {
  const left = Math.max(0, turnEnds - performance.now()) / 1000;
  for (const card of seats) {
    const { mark } = card.dataset;
    const seat = game.seats.find((seat) => seat.mark === mark);
    const notes = [
      mark === myMark && "You",
      seat && !seat.online && "Away",
      mark === game.turn && `${Math.ceil(left)} s left`,
    ];
    $(".player", card).textContent = seat?.name ?? "Open seat";
    $(".note", card).textContent = notes.filter(Boolean).join(" · ");
    $(".wins", card).textContent = seat?.wins === 1 ? "1 win" : `${seat?.wins ?? 0} wins`;
    card.classList.toggle("empty", !seat);
    card.classList.toggle("active", mark === (game.turn ?? game.winner));
    card.classList.toggle("ticking", mark === game.turn);
    card.style.setProperty("--left", left / game.turnSeconds);
  }
}

setInterval(() => game?.turn && drawSeats(), 100);
$("#link").value = location.href;
$("#link").onfocus = () => $("#link").select();
$("#copy").onclick = () =>
  navigator.clipboard.writeText(location.href).then(() => toast("Link copied"), toast);
$("#rematch").onclick = () => client.request("Rematch").catch(toast);

// ---- The connection ----

async function enter(connector) {
  if (!roomId) return drawLobby(await connector.request("Browse"));
  const entered = await connector.request("Enter", { roomId, name: sessionStorage.name });
  myMark = entered.mark;
  drawGame(game?.revision > entered.game.revision ? game : entered.game);
}

$("#name").onchange = () => {
  $("#name").value = sessionStorage.name = $("#name").value.trim() || sessionStorage.name;
  enter(client).catch(toast);
};
// A page that comes back through the browser's history has lost its connection.
onpageshow = (event) => event.persisted && location.reload();

function explain(error) {
  if (error.replaced) return "You carried on in another tab";
  return error.code === "NotFound" ? "This game has closed" : error.message;
}

try {
  await connect("/stream", {
    // Runs again after every reconnect.
    async onConnected(connector) {
      client ??= connector;
      await connector.request("Login", { token });
      await enter(connector);
    },
    onState(state) {
      const labels = { connected: "Live", reconnecting: "Reconnecting", closed: "Offline" };
      $("#connection").textContent = labels[($("#connection").dataset.state = state)];
    },
  });
  client.on("GameView", drawGame);
  client.on("Listing", (listing) => roomId || drawLobby(listing));
  const ended = await client.closed;
  if (ended.reason !== "ClientClose") finish(explain(ended.cause ?? ended));
} catch (error) {
  finish(explain(error));
}
