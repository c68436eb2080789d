//! Loads the profiles in `profiles/`, which are embedded in the binary.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use include_dir::{Dir, include_dir};

use super::file::{self, ProfileFile};
use super::{Diagnostic, GENERIC_PROFILE, Profile, ProfileError};

static PROFILE_DIRECTORY: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/profiles");

type SourcesByName<'a> = BTreeMap<&'a str, &'a str>;
type ProfilesByName = BTreeMap<String, Arc<Profile>>;

/// Returns all built-in profiles, which are parsed on the first call.
pub(super) fn get_builtin_profiles() -> &'static ProfilesByName {
    static BUILTIN_PROFILES: LazyLock<ProfilesByName> = LazyLock::new(|| {
        load_all(&list_sources()).unwrap_or_else(|error| panic!("a built-in profile is invalid:\n{error}"))
    });
    &BUILTIN_PROFILES
}

/// Returns the TOML text of each built-in profile.
fn list_sources() -> SourcesByName<'static> {
    let to_entry = |file: &'static include_dir::File<'_>| {
        let name = file.path().to_str()?.strip_suffix(".toml")?;
        Some((name, file.contents_utf8()?))
    };
    PROFILE_DIRECTORY.files().filter_map(to_entry).collect()
}

fn load_all(sources: &SourcesByName<'_>) -> Result<ProfilesByName, ProfileError> {
    let mut loaded = ProfilesByName::new();
    for (name, text) in sources {
        load_profile(name, text, sources, &mut loaded, &[])?;
    }
    Ok(loaded)
}

/// Loads the profile `name` after its ancestors. `descendants` are the profiles in progress that extend `name`.
fn load_profile(
    name: &str,
    text: &str,
    sources: &SourcesByName<'_>,
    loaded: &mut ProfilesByName,
    descendants: &[&str],
) -> Result<Arc<Profile>, ProfileError> {
    if let Some(profile) = loaded.get(name) {
        return Ok(profile.clone());
    }
    let text = file::normalize_text(text);
    let render_error = |diagnostic: Diagnostic| diagnostic.render(&format!("profiles/{name}.toml"), &text);
    let file = ProfileFile::parse(&text).map_err(render_error)?;
    let descendants = [descendants, &[name]].concat();
    let parent = match (file.parent_name(), sources.get(file.parent_name())) {
        (GENERIC_PROFILE, _) if name == GENERIC_PROFILE => Arc::default(),
        (parent, _) if descendants.contains(&parent) => {
            let message = format!("profiles extend each other in a cycle: {} -> {parent}", descendants.join(" -> "));
            return Err(render_error(Diagnostic::new(message).with_span(file.extends_span())));
        }
        (parent, Some(text)) => load_profile(parent, text, sources, loaded, &descendants)?,
        (parent, None) => {
            return Err(render_error(
                Diagnostic::unknown_name("profile", parent, sources.keys()).with_span(file.extends_span()),
            ));
        }
    };
    let profile = Arc::new(parent.extend_with(name, file));
    loaded.insert(name.into(), profile.clone());
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_builtin_profile_passes_validation_and_has_metadata() {
        for (name, text) in list_sources() {
            let profile = Profile::parse(name, text).unwrap_or_else(|error| panic!("{error}"));
            let metadata = &profile.metadata;
            assert!(!metadata.description.is_empty() && !metadata.source.is_empty(), "{name}");
            assert!(metadata.checked.is_some(), "{name}");
        }
    }

    #[test]
    fn inheritance_cycle_is_rejected() {
        let sources = SourcesByName::from([("generic", ""), ("a", "extends = 'b'"), ("b", "extends = 'a'")]);
        let error = load_all(&sources).unwrap_err().to_string();
        assert!(error.contains("cycle: a -> b -> a") && error.contains("profiles/b.toml:1"), "{error}");
    }
}
