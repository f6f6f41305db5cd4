//! Addons on real clusters in containers, with real helm, containerd and `docker-registry`.

mod catalogue;
mod charts;
mod check;
#[path = "../support/cluster.rs"]
pub mod cluster;
mod lab;
mod manifests;
mod offline;
#[path = "../builder/registry.rs"]
pub mod registry;
mod servers;
#[path = "../support/tools.rs"]
pub mod tools;
#[path = "../support/workload.rs"]
pub mod workload;

use cluster::{Cluster, node};

/// One cluster serves them all, since starting it takes as long as any of them.
#[test]
fn manifests_charts_and_the_catalogue_on_one_control_plane() {
    let lab = lab::Lab::new(Cluster::new(""), node("cp-1", "control-plane", 11));
    lab.write("");
    lab.up("");
    manifests::are_installed_changed_pruned_repaired_and_removed(&lab);
    manifests::a_kind_that_is_served_late_is_no_failure(&lab);
    manifests::a_failure_holds_only_what_it_blocks(&lab);
    charts::come_from_every_kind_of_source(&lab);
    catalogue::is_accepted_in_each_mode(&lab);
}
