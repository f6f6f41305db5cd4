//! The steps that make a host of the machine, before there is any Kubernetes.

pub mod clock;
pub mod containerd;
mod containerd_config;
pub mod data_disks;
pub mod files;
pub mod hooks;
pub mod images;
pub mod link;
pub mod names;
pub mod network;
mod networkd;
pub mod preflight;
pub mod proxy;
mod registries;
pub mod ssh;
pub mod systemd;
