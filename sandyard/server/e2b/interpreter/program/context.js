// Runs the code of a JavaScript context. Requests and answers are lines of JSON on descriptor 3, as child.py describes.
// The inspector's REPL mode allows a top-level `await`, and lets a later call declare a `const` again. It opens no port.
(() => {
  const { inspect } = require("util");
  const vm = require("vm");
  const { parse, stringify } = JSON;
  const socket = new (require("net").Socket)({ fd: 3 });
  const session = new (require("inspector").Session)();
  const MAX_TEXT = 100000;
  const IMPORT = /^([ \t]*)import\s*(?:([\w$\s,*{}]+?)\s*\bfrom\s*)?(["'][^"'\n]+["']);?/gm;

  let interrupt = () => {};
  const hidden = { load: (name) => import(name) };
  Object.defineProperty(globalThis, "__sandyard", { value: hidden });

  // The inspector cannot load modules, so imports become calls of `load`. Line numbers are kept.
  function withoutImports(code) {
    const load = (statement, indent, names = "", source) => {
      const [, first, all, some] = /^([\w$]+)?\s*,?\s*(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?/.exec(names);
      const patterns = [first && `{ default: ${first} }`, all, some && `{ ${some.replace(/\s+as\s+/g, ": ")} }`];
      const loading = `await __sandyard.load(${source})`;
      const lines = patterns.filter(Boolean).map((pattern) => `const ${pattern} = ${loading};`);
      return indent + (lines.join(" ") || `void ${loading};`).replace(/\n/g, " ") + statement.replace(/[^\n]/g, "");
    };
    return code.replace(IMPORT, load).replace(/\bawait import\(/g, "await __sandyard.load(");
  }

  // Text that only looks like an import, as in a template literal, must stay as it is.
  function prepared(code) {
    const compiles = (text) => {
      try {
        return Boolean(new vm.Script(`(async () => {${text}\n})`));
      } catch {
        return false;
      }
    };
    const isCode = (offset) => !compiles(`${code.slice(0, offset)}@${code.slice(offset)}`);
    const hasImports = !compiles(code) || [...code.matchAll(/\bawait import\(/g)].some((found) => isCode(found.index));
    return hasImports ? withoutImports(code) : code;
  }

  function evaluate(expression) {
    return new Promise((resolve, reject) => {
      interrupt = () => reject(new Error("Interrupted"));
      const finish = (failure, reply) => {
        if (failure) return reject(failure);
        const { objectId, value, unserializableValue } = reply.exceptionDetails?.exception ?? reply.result;
        hidden.take = reply.exceptionDetails ? reject : resolve;
        const { result } = post("Runtime.evaluate", { expression: "__sandyard", objectGroup: "call" });
        post("Runtime.callFunctionOn", {
          objectId: result.objectId,
          functionDeclaration: "function (value) { this.take(value); }",
          arguments: [{ objectId, value, unserializableValue }],
        });
        post("Runtime.releaseObjectGroup", { objectGroup: "call" });
      };
      const options = { expression, replMode: true, awaitPromise: true, objectGroup: "call" };
      hidden.start = () => session.post("Runtime.evaluate", options, finish);
      vm.runInThisContext("__sandyard.start()", { breakOnSigint: true, filename: "<sandyard>" });
    });
  }

  function post(method, options) {
    let answer;
    session.post(method, options, (_, reply) => (answer = reply));
    return answer;
  }

  function describe(error) {
    const isError = error instanceof Error;
    const lines = (isError ? String(error.stack) : `Uncaught ${inspect(error)}`).split("\n");
    const ours = lines.findIndex((line) => /^\s+at .*(node:inspector|\[eval\]|<sandyard>)/.test(line));
    return {
      name: isError ? String(error.name) : "Error",
      value: (isError ? String(error.message) : inspect(error)).slice(0, MAX_TEXT),
      traceback: `${lines.slice(0, ours < 0 ? undefined : ours).join("\n")}\n`.slice(0, MAX_TEXT),
    };
  }

  async function run({ id, code, env }) {
    const replaced = Object.keys(env).map((name) => [name, process.env[name]]);
    const answer = { id };
    Object.assign(process.env, env);
    try {
      const value = await evaluate(prepared(code));
      if (value !== undefined) answer.text = (typeof value === "string" ? value : inspect(value)).slice(0, MAX_TEXT);
    } catch (error) {
      answer.error = describe(error);
    }
    for (const [name, value] of replaced) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    socket.write(`${stringify(answer)}\n`);
  }

  session.connect();
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => process.stderr.write(describe(error).traceback));
  require("readline")
    .createInterface({ input: socket })
    .on("line", (line) => run(parse(line)))
    .on("close", () => process.exit());
})();
