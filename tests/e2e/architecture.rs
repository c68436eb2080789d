//! The rules of `docs/architecture.md`, checked against the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Returns the modules that `declarations`, a part of `lib.rs`, declares, in order.
fn list_modules(declarations: &str) -> Vec<&str> {
    declarations
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect()
}

/// Returns the path and source of each file of `module`, without comments and tests.
fn read_sources(module: &str) -> Vec<(PathBuf, String)> {
    let directory = format!("{ROOT}/src/{module}");
    let files = glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(&directory))).unwrap().map(Result::unwrap);
    let comments_and_tests = Regex::new(r"(?m)^\s*//.*$|(?s)#\[cfg\(test\)\]\nmod tests \{.*").unwrap();
    let sources: Vec<_> = files
        .filter(|file| !file.strip_prefix(&directory).unwrap().to_string_lossy().contains("tests"))
        .map(|file| (file.clone(), comments_and_tests.replace_all(&read_to_string(file).unwrap(), "").into_owned()))
        .collect();
    assert!(!sources.is_empty(), "{module} has no files");
    sources
}

fn read_lib_source() -> String {
    read_to_string(format!("{ROOT}/src/lib.rs")).unwrap()
}

#[test]
fn imports_run_one_way() {
    let (lib_source, import) = (read_lib_source(), Regex::new(r"\bcrate::(\w+|\{)").unwrap());
    let modules = list_modules(&lib_source);
    for (index, module) in modules.iter().enumerate() {
        for (file, code) in read_sources(module) {
            for found in import.captures_iter(&code) {
                assert!(modules[..=index].contains(&&found[1]), "{} imports {}", file.display(), &found[0]);
            }
        }
    }
}

#[test]
fn the_core_has_no_io_clock_or_randomness() {
    let impure = Regex::new(
        r"(?x) \b(tokio\w*|hyper\w*|axum|rusqlite|rustls|prometheus|tracing|fs|net|env|process|thread)::
             | \b(async\ fn|SystemTime|Instant|stdin|stdout|stderr|e?print(ln)?!|new_v4)
             | ::now\( | TimeZone::system",
    )
    .unwrap();
    let lib_source = read_lib_source();
    let core = list_modules(lib_source.split_once("// The edge.").unwrap().0);
    assert!(core.contains(&"projection") && !core.contains(&"store"));
    for (file, code) in core.into_iter().flat_map(read_sources) {
        assert_eq!(impure.find(&code).map(|found| found.as_str()), None, "in {}", file.display());
    }
}

#[test]
fn the_code_map_lists_every_module() {
    let map = read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    for module in list_modules(&read_lib_source()) {
        assert!(map.contains(&format!("| `{module}` |")), "{module} is missing");
    }
}

/// Matches `Dialect::Chat` and imports such as `Dialect::{Chat, Messages}` or `Dialect::*`.
const VARIANT: &str = r"\bDialect::(Chat\b|Messages\b|Responses\b|\{|\*)";

fn get_relative_path(file: &Path) -> String {
    file.strip_prefix(format!("{ROOT}/src")).unwrap().to_string_lossy().into_owned()
}

#[test]
fn shared_dialect_code_names_no_variant() {
    const ALLOWED_PREFIXES: [&str; 4] =
        ["dialect/chat/", "dialect/messages/", "dialect/responses/", "dialect/registry.rs"];
    let variant = Regex::new(VARIANT).unwrap();
    let comparison = Regex::new(&format!(r"[=!]= {VARIANT}|{VARIANT} [=!]=")).unwrap();
    for (file, code) in read_sources("dialect") {
        let path = get_relative_path(&file);
        let is_allowed = ALLOWED_PREFIXES.iter().any(|prefix| path.starts_with(prefix));
        assert!(is_allowed || path.ends_with("samples.rs") || !variant.is_match(&code), "{path} names a variant");
        assert!(!comparison.is_match(&code), "{path} compares a dialect with a variant");
    }
}

/// Returns the file that defines the item at `path`, starting from the module in `file` and following re-exports.
fn resolve_path(files: &BTreeMap<PathBuf, String>, file: &Path, path: &[&str]) -> Option<PathBuf> {
    let module = if file.ends_with("mod.rs") { file.parent()?.to_owned() } else { file.with_extension("") };
    let find_file = |module: &Path| {
        [module.with_extension("rs"), module.join("mod.rs")].into_iter().find(|file| files.contains_key(file))
    };
    let Some((&name, rest)) = path.split_first() else { return Some(file.to_owned()) };
    match name {
        "crate" => resolve_path(files, &find_file(&Path::new(ROOT).join("src").join(rest.first()?))?, &rest[1..]),
        "super" => resolve_path(files, &find_file(module.parent()?)?, rest),
        "self" => resolve_path(files, file, rest),
        _ => {
            if let Some(child) = find_file(&module.join(name)) {
                return resolve_path(files, &child, rest);
            }
            let mut exports = files[file].split("pub use ").skip(1).filter_map(|rest| rest.split(';').next());
            let export = exports.find(|export| export.split([':', '{', '}', ',', ' ', '\n']).any(|word| word == name));
            match export.and_then(|export| export.trim_start_matches("self::").split("::").next()) {
                Some(child) => resolve_path(files, &find_file(&module.join(child))?, path),
                None => Some(file.to_owned()),
            }
        }
    }
}

#[test]
fn dialect_and_projection_have_no_import_cycles() {
    let files: BTreeMap<_, _> = ["dialect", "projection"].into_iter().flat_map(read_sources).collect();
    let import = Regex::new(r"(?m)^use ((?:crate|super|self)(?:::\w+)*)(?:::\{([^}]*)\})?;").unwrap();
    let mut dependencies: BTreeMap<PathBuf, BTreeSet<PathBuf>> = BTreeMap::new();
    for (file, code) in &files {
        for captures in import.captures_iter(code) {
            let names = captures.get(2).map_or("self", |names| names.as_str());
            for name in names.split(',').map(str::trim).filter(|name| !name.is_empty()) {
                let path: Vec<_> = captures[1].split("::").chain(name.split("::")).collect();
                let dependency = resolve_path(&files, file, &path).filter(|dependency| dependency != file);
                dependencies.entry(file.clone()).or_default().extend(dependency);
            }
        }
    }
    assert!(dependencies.values().any(|imports| !imports.is_empty()), "no import was resolved");

    // Repeatedly remove the files that import no remaining file. Any that are left are in a cycle or import one.
    while let Some(leaf) = dependencies
        .iter()
        .find(|(_, imports)| imports.iter().all(|import| !dependencies.contains_key(import)))
        .map(|(file, _)| file.clone())
    {
        dependencies.remove(&leaf);
    }
    let remaining: Vec<_> = dependencies.keys().map(|file| get_relative_path(file)).collect();
    assert!(remaining.is_empty(), "there is an import cycle among {remaining:?}");
}

#[test]
fn no_dialect_variant_is_named_outside_its_modules() {
    const ALLOWED_PREFIXES: [&str; 5] = ["dialect/", "profile/", "store/format/", "demo/", "probe/request.rs"];
    let variant = Regex::new(VARIANT).unwrap();
    let violations: Vec<_> = list_modules(&read_lib_source())
        .into_iter()
        .flat_map(read_sources)
        .filter(|(_, code)| variant.is_match(code))
        .map(|(file, _)| get_relative_path(&file))
        .filter(|path| !ALLOWED_PREFIXES.iter().any(|prefix| path.starts_with(prefix)))
        .collect();
    assert!(violations.is_empty(), "use `Dialect::spec` or `Dialect::format` instead of a variant in {violations:?}");
}
