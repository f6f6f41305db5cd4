//! `kiln build` beside mkosi, on the default profile.

use kiln_plumbing::file;

use crate::{Figure, MIB, mkosi::Mkosi, project::Project, timed};

/// With two libraries that the image lacks.
const PACKAGE: &str = "jq";

pub fn measure() -> Vec<Figure> {
    let (project, mkosi) = (Project::new(), Mkosi::set_up());
    let with_package = format!("version = '1'\npackages = ['{PACKAGE}']");
    for layer in [&with_package, "version = '1'"] {
        project.write("site/layer.toml", layer);
        project.run("lock node.toml");
    }
    project.empty_cache();

    let (cold, unchanged) = (project.cost("build node.toml"), project.cost("build node.toml"));
    let peer_cold = timed(|| mkosi.run("cold"));
    let (size, peer_size) = (project.number("inspect node:1", "size"), mkosi.run("size").parse::<f64>().unwrap());

    project.write("site/files/etc/site.conf", "changed");
    file::write(mkosi.extra().join("etc/site.conf"), 0o644, "changed").unwrap();
    let (changed, peer_changed) = (project.cost("build node.toml"), timed(|| mkosi.run("rebuild")));

    project.write("site/layer.toml", with_package);
    let added = project.cost("lock node.toml").seconds + project.cost("build node.toml").seconds;
    let peer_added = timed(|| mkosi.run(&format!("rebuild --package {PACKAGE}")));
    vec![
        Figure::new("build, with only the downloads cached", cold.seconds, "s").against(peer_cold, 5.0),
        Figure::new("rebuild after one changed file", changed.seconds, "s").against(peer_changed, 20.0),
        Figure::new("lock and rebuild after one added package", added, "s").against(peer_added, 5.0),
        Figure::new("rebuild with nothing changed", unchanged.seconds, "s").at_most(0.3),
        Figure::new("size of the default release", size / MIB, "MiB").against(peer_size / MIB, 2.0),
    ]
}
