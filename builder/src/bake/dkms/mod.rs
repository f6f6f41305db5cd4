//! Kernel modules from DKMS sources, compiled against the image's kernel in a throwaway copy of the image.

use anyhow::{Context, Result, anyhow, ensure};

use super::{kernel, packages};
use crate::{
    format::control::Relation,
    lock::{Inputs, Pin},
    profile::{Layer, schema::is_dkms_folder},
    progress,
    sandbox::{self, Job},
    secure_boot,
    tree::{self, Content, Damaged, Entry, Tree},
};

const COMPILE: &str = include_str!("compile.sh");
const FOLDER: &str = "/kiln/source";
const OUT: &str = "/kiln/out";

/// With the sources, the packages whose names start like this decide what the modules are.
const TOOLCHAIN: [&str; 4] = ["linux-headers-", "linux-kbuild-", "gcc-", "binutils-"];

/// An item of a layer's `dkms`.
pub struct Source {
    item: String,
    /// With none, it is a package.
    files: Option<Tree>,
}

/// `view` has all of the layer's own files.
pub fn sources(layer: &Layer, view: &Tree) -> Result<Vec<Source>> {
    let folder = |item: &str| {
        let (mut files, folder) = (Tree::default(), view.resolve(&tree::plain(item)?)?);
        ensure!(
            view.follow(&tree::join(&folder, "dkms.conf")).is_some(),
            "{}: the layer has no {item}/dkms.conf\nhint: bring it with a download, the build script or `files/`",
            layer.place(item)
        );
        files.graft(view, &folder, FOLDER).map(|()| files)
    };
    let source = |item: &String| {
        let files = is_dkms_folder(item).then(|| folder(item)).transpose()?;
        Ok(Source { item: item.trim_end_matches("=*").to_owned(), files })
    };
    layer.keys.dkms.iter().map(source).collect()
}

/// The modules of `source`, signed if there is a key, where the kernel in `installed` prefers them to its own.
pub fn modules(inputs: Inputs<'_>, layer: &Layer, source: &Source, installed: &Tree) -> Result<Tree> {
    let kernel = kernel::version(installed)?;
    let script = layer.keys.dkms_script.as_ref().map(|script| layer.folder.document(script)).transpose()?;
    let script = script.map_or_default(|script| script.text);
    let compiled = compile(inputs, source, &script, installed, kernel).map_err(|error| {
        if Damaged::behind(&error).is_some() {
            return error;
        }
        anyhow!(
            "{}: {} does not compile for the kernel {kernel}: {error:#}\n\
             hint: take a version that supports this kernel, or another kernel with `[params.kernel] package`",
            layer.place("dkms"),
            source.item
        )
    })?;
    let key = inputs.profile.secure_boot.as_ref().map(secure_boot::Settings::signer).transpose()?;
    let mut placed = Tree::default();
    for (name, module) in compiled.iter().filter_map(|(name, entry)| Some((name, entry.content()?))) {
        let module = match &key {
            Some(key) => Content::from_bytes(key.sign_module(&module.read()?)?),
            None => module.clone(),
        };
        placed.insert(&format!("/usr/lib/modules/{kernel}/updates/dkms{name}"), Entry::file(module, 0o644))?;
    }
    Ok(placed)
}

fn compile(inputs: Inputs<'_>, source: &Source, script: &str, installed: &Tree, kernel: &str) -> Result<Tree> {
    let Inputs { lock, sources, .. } = inputs;
    let (argument, digest) = if let Some(files) = &source.files {
        (FOLDER, files.fingerprint())
    } else {
        let wanted: Relation = source.item.parse()?;
        let pin = lock.build_packages.iter().find(|pin| pin.name == wanted.name);
        let pin = pin.context("it is a virtual package, or one of the image's own `packages`")?;
        (pin.name.as_str(), pin.blob().digest)
    };
    let is_tool = |pin: &&Pin| TOOLCHAIN.iter().any(|start| pin.name.starts_with(start));
    let tools: Vec<_> = lock.build_packages.iter().filter(is_tool).map(Pin::blob).collect();
    let command = ["bash", "-c", COMPILE, "compile", argument, kernel, OUT, script].map(str::to_owned);
    sources.cache.lasting_tree(&("dkms", &command, digest, tools), || {
        let mut root = packages::with_build_packages(inputs, installed)?;
        source.files.iter().try_for_each(|files| root.graft(files, "/", "/"))?;
        root.insert(OUT, Entry::dir())?;
        let job = Job { commands: vec![command.to_vec()], output: OUT.to_owned(), ..Job::default() };
        let title = format_args!("Compiling {} for {kernel}", source.item);
        let modules = progress::step(title, || sandbox::run(&sources.cache, &root, job))?;
        ensure!(!modules.is_empty(), "it made no module");
        Ok(modules)
    })
}
