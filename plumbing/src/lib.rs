//! The I/O that `kiln` and `kiln-node` share.

pub mod file;
pub mod gzip;
pub mod helm;
pub mod limit;
pub mod partial;
pub mod pki;
pub mod process;
pub mod retry;
pub mod socket;
pub mod wire;
pub mod yaml;
