//! The fictional repository that the scripted agent works in, and the agent's tools.

use serde_json::{Value, json};

pub const READ_FILE: &str = "read_file";

const MODULES: [&str; 8] = ["cart", "invoice", "discount", "shipping", "refund", "stock", "customer", "report"];
const VERBS: [&str; 9] = ["load", "validate", "total", "split", "merge", "archive", "restore", "export", "audit"];

/// The name, the description and the required parameter of each tool.
const TOOLS: [(&str, &str, &str); 6] = [
    (READ_FILE, "Read a text file of the repository, and return its lines with their numbers.", "path"),
    ("list_folder", "List the files and folders in a folder, leaving out what git ignores.", "path"),
    ("search", "Find the lines that match a regular expression, in every tracked file.", "pattern"),
    ("apply_patch", "Apply a unified diff. Nothing changes unless every hunk applies.", "diff"),
    ("run_tests", "Run the tests whose names contain some text, and return their output.", "filter"),
    ("git_log", "List the latest commits that touched a path, the newest first.", "path"),
];

pub fn build_tools() -> Vec<Value> {
    let build_tool = |(name, description, argument): (&str, &str, &str)| {
        let limit = json!({"type": "integer", "description": "The most lines to return."});
        let properties = json!({argument: {"type": "string"}, "limit": limit});
        let parameters = json!({"type": "object", "properties": properties, "required": [argument]});
        json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
    };
    TOOLS.map(build_tool).into()
}

/// Returns the path of the file that the simulated model reads in step `index`.
pub fn get_path(index: usize) -> String {
    format!("shop/{}.py", MODULES[index % MODULES.len()])
}

pub fn read_file(path: &str) -> String {
    let noun = path.trim_start_matches("shop/").trim_end_matches(".py");
    let generate_function = |verb: &&str| {
        format!(
            "def {verb}_{noun}(db, {noun}_id, *, strict=True):\n    {noun} = db.get(\"{noun}\", {noun}_id)\n    \
             if {noun} is None and strict:\n        raise NotFound(\"can't {verb} this {noun}\")\n    \
             cents = sum(line.cents * line.count for line in {noun}.lines)\n    \
             return db.record(\"{verb}\", {noun}, cents=round(cents * {noun}.rate))\n\n"
        )
    };
    // The number of functions depends on the name, so that the files differ in length.
    VERBS.iter().take(noun.len() + 1).map(generate_function).collect()
}
