//! Tests of cache lifetimes and of keep-warm pings.

mod provider;
mod replay;
mod serve;
