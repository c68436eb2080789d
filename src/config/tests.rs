use std::collections::BTreeSet;
use std::time::Duration;

use bytesize::{GB, MB};
use clap::Args;
use http::request::Parts;

use super::*;
use crate::profile::Profile;
use crate::store::StoreLocation;
use crate::transcript::{Dialect, Mode};

/// Loads the settings from a config file with the content `toml`, and no flags.
pub(crate) fn load_settings(toml: &str) -> Result<ServerSettings, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, toml).unwrap();
    let store = StoreArgs { config: Some(file.path().into()), ..StoreArgs::default() };
    ServerSettings::load(&ServeArgs { store, ..ServeArgs::default() })
}

/// Builds a request head from `target` and header lines of the form `name: value`.
pub(crate) fn build_request_head(target: &str, headers: &[&str]) -> Parts {
    let pairs = headers.iter().map(|line| line.split_once(": ").unwrap());
    let request = pairs.fold(http::Request::post(target), |request, (name, value)| request.header(name, value));
    request.body(()).unwrap().into_parts().0
}

fn load_routes(toml: &str) -> Routes {
    load_settings(toml).unwrap().routes
}

fn get_error_message(toml: &str) -> String {
    load_settings(toml).unwrap_err().to_string()
}

#[test]
fn each_hosted_provider_has_a_route_by_default() {
    let routes = load_routes("");
    assert!(routes.default().is_none() && routes.find_by_name("generic").is_none());
    for profile in Profile::list_builtins() {
        let Some(url) = &profile.base_url else { continue };
        let route = routes.find_by_name(&profile.name.to_uppercase()).unwrap();
        assert!(url.starts_with("https://") && route.key.is_none() && route.profile.name == profile.name);
        for dialect in Dialect::ALL {
            let endpoint = route.endpoints[0]
                .base_url
                .join(route.endpoints[0].base_url.version_prefix(dialect), dialect.endpoint_path(), "")
                .unwrap();
            assert_eq!(endpoint.to_string(), format!("{url}/{}", dialect.endpoint_path()));
        }
    }
}

#[test]
fn defaults_match_the_documentation() {
    let settings = load_settings("").unwrap();
    assert_eq!([settings.listen, settings.admin_listen].map(|at| at.to_string()), ["127.0.0.1:8484", "127.0.0.1:8485"]);
    assert_eq!(settings.store.max_age, Some(Duration::from_secs(14 * SECONDS_PER_DAY)));
    assert_eq!((settings.store.max_bytes, settings.store.cache_bytes), (Some(5 * GB), 256 * MB));
    let route = &settings.routes.named()[0];
    assert_eq!((route.mode, route.stall_timeout), (Mode::Faithful, Duration::from_secs(1800)));
    assert_eq!(route.compaction, crate::planner::CompactionPolicy { at: None, on_overflow: false, keep_recent: 8 });
}

#[test]
fn unnamed_upstream_is_the_only_route_and_infers_its_profile() {
    let hosted = load_routes("upstream = 'https://API.groq.com/'");
    let route = hosted.default().unwrap();
    assert!(hosted.named().is_empty());
    assert_eq!(
        (&*route.profile.name, &*route.endpoints[0].base_url.to_string()),
        ("groq", "https://api.groq.com/openai/v1")
    );
    assert_eq!(load_routes("upstream = 'localhost:1'").default().unwrap().profile.name, "generic");
    assert_eq!(load_routes("upstream = 'localhost:1'\nprofile = 'VLLM'").default().unwrap().profile.name, "vllm");
}

#[test]
fn provider_messages_endpoint_uses_the_messages_dialect() {
    let routes = load_routes("upstream = 'https://api.deepseek.com/anthropic/'");
    let route = routes.default().unwrap();
    let dialect = route.profile.resolve_rules("any", &BTreeSet::new()).select_dialect(Dialect::Messages, false);
    let endpoint = route.endpoints[0]
        .base_url
        .join(route.endpoints[0].base_url.version_prefix(dialect), dialect.endpoint_path(), "")
        .unwrap();
    assert_eq!(endpoint, "https://api.deepseek.com/anthropic/v1/messages");
}

#[test]
fn named_upstream_extends_or_replaces_built_in_routes() {
    let routes = load_routes("upstream = ['vllm=localhost:1', 'DeepSeek=localhost:2', 'other=localhost:3']");
    let describe_route = |name| {
        routes
            .find_by_name(name)
            .map(|route| format!("{} {}", route.profile.name, route.endpoints[0].base_url))
            .unwrap()
    };
    assert_eq!(describe_route("vllm"), "vllm http://localhost:1/v1");
    assert_eq!(describe_route("deepseek"), "deepseek http://localhost:2/v1");
    assert_eq!(describe_route("other"), "generic http://localhost:3/v1");
    assert!(routes.find_by_name("openai").unwrap().is_built_in);
}

#[test]
fn a_route_has_its_own_mode_compaction_aliases_and_prices() {
    let routes = load_routes(
        "mode = 'Observe'\nkeep_recent = 4\n\
         [[route]]\nname = 'a'\nurl = 'localhost:1'\nmode = 'ECONOMY'\ncompact_at = '90k'\naliases = { Prod = 'big-1' }\n\
         [[route]]\nname = 'b'\nurl = 'localhost:2'\n\
         [[price]]\nmodel = 'big-*'\ninput = 2\nread = 0.25\n",
    );
    let [a, b] = ["a", "b"].map(|name| routes.find_by_name(name).unwrap());
    assert_eq!((a.mode, b.mode), (Mode::Economy, Mode::Observe));
    assert_eq!(a.compaction, crate::planner::CompactionPolicy { at: Some(90_000), on_overflow: true, keep_recent: 4 });
    assert_eq!((a.resolve_alias("prod"), b.resolve_alias("prod")), ("big-1", "prod"));
    assert_ne!(a.account_id, b.account_id);
    let prices = |model| a.profile.resolve_rules(model, &BTreeSet::new()).prices.clone();
    assert_eq!((prices("big-1").input, prices("big-1").read, prices("small").input), (Some(2.0), 0.25, None));
}

#[test]
fn config_file_accepts_bom_crlf_and_no_final_newline() {
    let clean = "store = 'Memory'\nmax_body = 1000\n\n[[route]]\nname = 'a'\nurl = 'http://localhost:1/v1'\n";
    for variant in [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.trim_end().into()] {
        let settings = load_settings(&variant).unwrap();
        assert_eq!((settings.store.location, settings.limits.max_body_bytes), (StoreLocation::Memory, 1000));
        assert_eq!(
            settings.routes.find_by_name("a").unwrap().endpoints[0].base_url.to_string(),
            "http://localhost:1/v1"
        );
    }
}

#[test]
fn error_has_line_number_and_suggested_key() {
    let message = get_error_message("\u{feff}mode = 'economy'\r\n[[route]]\r\nname = 'a'\r\nprofle = 'vllm'\r\n");
    assert!(message.contains(":4:1") && message.contains("did you mean `profile`?"), "{message}");
    let message = get_error_message("quiet = true\nmax_body = 'plenty'");
    assert!(message.contains(":2:") && message.contains("expected a size"), "{message}");
    assert!(get_error_message("profile = 'deepsek'").contains("did you mean `deepseek`?"));
}

#[test]
fn errors_contain_no_secret() {
    for toml in [
        "admin_tokn = 'hush'",
        "Admin_Token = 'hush'",
        "stor = 'postgres://me:hush@db/x'",
        "store = 'mysql://me:hush@db/x'",
        "upstream = 'https://me:hush@h.example'",
        "[[route]]\nname = 'openai'\napi_key = 'hush'",
        "[[route]]\nname = 'openai'\nkey_env = 'sk-hush'",
    ] {
        assert!(!get_error_message(toml).contains("hush"), "{}", get_error_message(toml));
    }
}

#[test]
fn errors_name_the_invalid_setting() {
    for (toml, expected_text) in [
        ("upstream = 'localhost:1,localhost:2'", "repeat --upstream"),
        ("upstream = 'v1=localhost:1'", "not be `v1`"),
        ("upstream = 'h.example'", "http://"),
        ("[[route]]\nname = 'mine'", "has no URL"),
        ("[[route]]\nname = 'openai'\n[[route]]\nname = 'OpenAI'", "two routes"),
        ("[[user]]\nname = 'a'\ntoken_env = 'NO_SUCH_VARIABLE'", "NO_SUCH_VARIABLE"),
        ("builtin_routes = false", "no route"),
        ("tls_key = 'key.pem'", "--tls-cert"),
        ("volatile = '('", "--volatile"),
    ] {
        assert!(get_error_message(toml).contains(expected_text), "{toml}: {}", get_error_message(toml));
    }
}

#[test]
fn every_flag_has_a_variable_and_is_documented() {
    let manual = include_str!("../../docs/configuration.md");
    for arg in ServeArgs::augment_args(clap::Command::new("serve")).get_arguments() {
        let flag = arg.get_long().unwrap();
        assert_eq!(arg.get_env().unwrap(), &*format!("REFRAIN_{}", flag.to_uppercase().replace('-', "_")));
        assert!(manual.contains(&format!("`--{flag}")), "--{flag}");
    }
}

#[test]
fn projection_args_set_the_same_settings_as_the_flags_of_serve() {
    let command = ProjectionArgs::augment_args(clap::Command::new("replay"));
    let matches = command.get_matches_from(["replay", "--compact-at", "90k", "--pruned-placeholder", "[cut]"]);
    let options = <ProjectionArgs as clap::FromArgMatches>::from_arg_matches(&matches).unwrap().into();
    let settings = ServerSettings::load(&ServeArgs { options, ..ServeArgs::default() }).unwrap();
    assert_eq!(settings.routes.named()[0].compaction.at, Some(90_000));
    assert_eq!(settings.pruned_placeholders, ["[cut]"]);
}
