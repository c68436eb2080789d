//! End-to-end tests through the real binary and real sockets. They form one test binary, so that it is linked once.

mod architecture;
mod compaction;
mod demo;
mod deploy;
mod dialects;
mod explain;
mod figures;
mod invariants;
mod keep_warm;
mod logins;
mod metrics;
mod pages;
mod pools;
mod prefix_index;
mod probe;
mod profiles;
pub mod providers;
mod public_names;
mod repairs;
mod requirements;
mod run;
mod safety;
mod sdks;
mod serve;
mod sessions;
pub mod support;
