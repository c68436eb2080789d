mod generated;
mod loading;
mod providers;
mod refusals;

use super::*;

fn load_builtin(name: &str) -> Arc<Profile> {
    Profile::find_builtin(name).unwrap()
}

fn resolve_default_rules(profile: &Profile, model: &str) -> Arc<ModelRules> {
    profile.resolve_rules(model, &BTreeSet::new())
}
