// Ordinary zod types. Run it from a folder that has the packages zod (4) and zod-to-json-schema:
//   node zod_types.mjs          prints each type's JSON schema, which is tests/data/zod-schemas.json
//   node zod_types.mjs check    reads [[name, JSON text], ...] and prints the pairs that zod refuses
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(process.cwd() + "/");
const v4 = require("zod").z, v3 = require("zod/v3").z, { zodToJsonSchema } = require("zod-to-json-schema");

const tagged = (z, tag) => z.object({ kind: z.literal(tag).default(tag), size: z.number().optional() });
const formats = ["email", "url", "uuid", "emoji", "cuid", "cuid2", "ulid", "nanoid", "base64", "base64url", "date", "duration"];
const common = (z) => {
  const tree = z.object({ name: z.string(), children: z.lazy(() => z.array(tree).max(2)) });
  const point = z.object({ x: z.number().int() });
  return {
    ...Object.fromEntries(formats.map((name) => [name, z.string()[name]()])),
    affixes: z.string().startsWith("a/").endsWith(".").includes("@"),
    length: z.string().min(2).max(5),
    regex: z.string().regex(/^(?=.*\d)[a-z\d]{3,6}$/),
    int: z.number().int().positive(),
    range: z.number().gt(0).lt(1),
    cents: z.number().multipleOf(0.25).min(-5).max(5),
    literals: z.union([z.literal(1), z.literal("é"), z.literal(true), z.null()]),
    enum: z.array(z.enum(["a", "ab"])).nonempty(),
    record: z.record(z.string(), z.boolean()),
    recordOfEnum: z.record(z.enum(["a", "b"]), z.number()),
    recordOfUuid: z.record(z.string().uuid(), z.null()),
    recordOfShort: z.record(z.string().min(2).max(3), z.null()),
    tuple: z.tuple([z.string(), z.number()]),
    rest: z.tuple([z.string()]).rest(z.boolean()),
    optional: z.string().optional(),
    loose: z.object({ a: z.any(), b: z.string().nullish(), c: z.never().optional() }).catchall(z.number()),
    both: z.intersection(z.object({ a: z.string() }), z.object({ b: z.number() })),
    tagged: z.discriminatedUnion("kind", [tagged(z, "cat"), tagged(z, "dog")]),
    shared: z.object({ from: point, to: point }),
    tree,
  };
};
const types = {};
const add = (version, own, convert) => {
  for (const [name, type] of Object.entries(own)) types[`${version} ${name}`] = { type, schema: convert(type) };
};
add("v3", { ...common(v3), ip: v3.string().ip(), offset: v3.string().datetime({ offset: true }) }, zodToJsonSchema);
add("v4", {
  ...common(v4),
  ...Object.fromEntries(["hostname", "ipv4", "ipv6", "cidrv4", "e164", "guid", "int32"].map((name) => [name, v4[name]()])),
  datetime: v4.iso.datetime(),
  local: v4.iso.datetime({ local: true }),
  time: v4.iso.time(),
  lowercase: v4.string().lowercase(),
  partial: v4.partialRecord(v4.enum(["a", "b"]), v4.number()),
  template: v4.templateLiteral(["id-", v4.number().int()]),
  json: v4.json(),
}, v4.toJSONSchema);
add("v4 input", { tagged: common(v4).tagged }, (type) => v4.toJSONSchema(type, { io: "input" }));

if (process.argv[2] === "check") {
  const pairs = JSON.parse(readFileSync(0, "utf8"));
  console.log(JSON.stringify(pairs.filter(([name, text]) => !types[name].type.safeParse(JSON.parse(text)).success)));
} else {
  const lines = Object.entries(types).map(([name, { schema }]) => `${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
  console.log(`{\n${lines.join(",\n")}\n}`);
}
