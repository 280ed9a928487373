// The Colyseus peer: node server.js PORT. State patches are off, since only messages are measured.
import { Room, Server } from "@colyseus/core";
import { WebSocketTransport } from "@colyseus/ws-transport";

class Chat extends Room {
  lines = 0;

  onCreate({ ticking }) {
    this.patchRate = null;
    this.onMessage("say", (client, { text }) => {
      if (ticking) this.setSimulationInterval(() => this.say("clock", text), 50);
      else this.say(client.sessionId, text);
    });
  }

  say(name, text) {
    this.broadcast("said", { name, text, line: ++this.lines });
  }
}

const server = new Server({ transport: new WebSocketTransport({ maxPayload: 65536 }), greet: false });
server.define("chat", Chat);
await server.listen(Number(process.argv[2]), "127.0.0.1");
