//! The installer: what the initrd does when its medium says so. It tries until it has succeeded.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use kiln_plumbing::file;
use kiln_spec::{
    digest::Digest,
    disk, esp,
    hardware::{Disk, Holding},
    install::{self, Ask, Order},
    metadata::nocloud,
    release::{Manifest, NETWORK_DRIVERS},
    storage::{self, Storage},
};
use rustix::{mount::MountFlags, system::RebootCommand};

use super::{
    boot_entry,
    link::{self, Lease},
    source::{self, Files, Server},
    target::Target,
};
use crate::{
    boot::machine::{
        self, console,
        firmware::{self, Origin},
        modules::Loader,
        slot,
    },
    fetch::Fetcher,
    hardware::{self, disks},
    screen::{Screen, Status},
    seed::{self, Seed},
};

/// USB and SAS disks appear a while after their controller. The machine is looked at once nothing has for this long.
const QUIET: Duration = Duration::from_secs(3);
const NEXT_TRY: Duration = Duration::from_secs(10);

/// What the boot medium asks for, if it is an installer's.
pub fn order() -> Result<Option<Order>> {
    let path = install::ORDER_PATHS.into_iter().find(|path| Path::new(path).exists());
    path.map(|path| serde_json::from_slice(&file::read(path)?).context(path)).transpose()
}

pub fn run(order: Order) -> Result<Infallible> {
    crate::resolver::resolve_without_modules();
    let mut loader = Loader::start()?;
    loader.prepare_to_install()?;
    firmware::mount_variables(MountFlags::empty())?;
    let (server, screen) = (Server::of(&order), Screen::new());
    let mut installer = Installer { order, loader, server, lease: None, screen, status: Status::default(), writes: 0 };
    while let Err(error) = installer.attempt() {
        installer.status.error = Some(format!("{error:#}"));
        installer.screen.show(&installer.status);
        installer.report(format!("failed: {error:#}"));
        // A failure that comes after the writing must not wear the disk out.
        thread::sleep(NEXT_TRY * (1 << installer.writes.min(6)));
    }
    installer.step("restart");
    rustix::system::reboot(RebootCommand::Restart).context("cannot restart")?;
    anyhow::bail!("the machine did not restart")
}

struct Installer {
    order: Order,
    loader: Loader,
    server: Option<Server>,
    lease: Option<Lease>,
    screen: Screen,
    status: Status,
    /// How often the slot has been written.
    writes: u32,
}

struct Job {
    release: Manifest,
    files: Files,
    storage: Storage,
    disks: Vec<Disk>,
    /// `kiln serve` gives it last, and a plain ISO has none.
    seed: Option<Seed>,
    /// Whether a Kiln that is on the disk may go.
    reinstall: bool,
}

impl Installer {
    fn attempt(&mut self) -> Result<()> {
        self.lease = None;
        self.step("hardware");
        let job = self.find_job()?;
        self.status.release = format!("{}:{}", job.release.name, job.release.version);
        self.status.address = self.lease.as_ref().map_or_default(|lease| lease.address.to_string());
        self.step("disk");
        // A disk is known by the metadata that it was installed with, so a medium that stays in does not wipe it again.
        let guid = job.seed.as_ref().map(|seed| disk::guid(Digest::of(seed.user_data()), "disk"));
        let is_this_install = |disk: &Disk| guid.is_some_and(|guid| disk.holds == Holding::Kiln(guid.to_string()));
        let replaces = |disk: &Disk| {
            job.reinstall
                || (job.seed.is_some() && job.storage.wipe && job.storage.disk.fits(disk) && !is_this_install(disk))
        };
        let (table, sector, ticket) = match job.storage.target(&job.disks, replaces)? {
            storage::Target::Start(disk) => {
                console::say(format_args!("Kiln is installed on {}, and stays", disk.name));
                (machine::disk::Disk::open(&Path::new("/sys/block").join(&disk.name))?.table, disk.sector, None)
            }
            storage::Target::Write(disk) => {
                let device = Target::open(&disks::node(&disk.name))?;
                let target = Target::claim(device, disk, &job.release, job.storage.slot_size, guid);
                let target = target.with_context(|| format!("cannot use {disk}"))?;
                let (files, ticket) = (self.fill(&target, disk, &job)?, target.ticket);
                (target.finish(&files)?, disk.sector, Some(ticket))
            }
        };
        // The disk is whole. If the server does not hear of it, it will when this machine next boots the installer.
        if let Some(server) = &self.server {
            server.ask(Ask::Installed { ticket }).ok();
        }
        if let Err(error) = boot_entry::add(&table, sector, self.server.is_some()) {
            console::say(format_args!("warning: {error:#}; have the firmware start the disk"));
            thread::sleep(NEXT_TRY);
        }
        Ok(())
    }

    /// Writes the slot, and returns what goes on the EFI system partition.
    fn fill(&mut self, target: &Target, disk: &Disk, job: &Job) -> Result<esp::Files> {
        console::say(format_args!("installing on {disk}"));
        self.writes += 1;
        let (total, mut done) = (job.release.layers.iter().map(|layer| layer.blob.size).sum::<u64>(), 0);
        target.write_slot(&job.release, &mut |layer, to| {
            self.step(&format!("write {} ({}%)", disk.name, done * 10 / total * 10));
            done += layer.blob.size;
            self.keep_lease()?;
            job.files.copy(layer.blob, to)
        })?;
        let mut files = esp::files(&job.release, |blob| job.files.read(blob))?;
        let (lease, screen, status) = (&mut self.lease, &mut self.screen, &mut self.status);
        let waiting = || {
            status.step = format!("consent (the code is {})", install::code(target.ticket));
            screen.show(status);
            lease.as_mut().map_or(Ok(()), Lease::keep)
        };
        let served = self.server.as_ref().map(|server| server.metadata(target.ticket, waiting)).transpose()?;
        for (name, bytes) in served.iter().chain(&job.seed).flat_map(|seed| &seed.0) {
            files.push((format!("{}/{name}", esp::SEED), bytes.clone()));
        }
        Ok(files)
    }

    fn find_job(&mut self) -> Result<Job> {
        let command_line = file::read_text("/proc/cmdline")?;
        let root_hash = slot::root_hash(&command_line);
        if !matches!(self.order, Order::Iso) {
            self.loader.add_drivers(|| file::read(install::DRIVERS_PATH))?;
        }
        self.settle()?;
        if let Some(server) = &self.server {
            let disks = list_disks(&[]);
            let (lease, plan) = server.plan(&disks)?;
            (self.lease, self.status.name) = (Some(lease), plan.name.to_string());
            let install::Plan { release, files, storage, reinstall, .. } = plan;
            return Ok(Job { release, files: Files::web(&files), storage, disks, seed: None, reinstall });
        }
        let mut media = Vec::new();
        let (files, release, mut seed) = if let Order::Folder { url } = &self.order {
            let given = command_line.split_whitespace().find_map(|word| word.strip_prefix(install::URL_ARGUMENT));
            let hint = "hint: start it with its boot.ipxe; under Secure Boot, export it with `--url`";
            let files =
                Files::web(given.or(url.as_deref()).with_context(|| format!("the installer has no URL\n{hint}"))?);
            let (lease, release) = link::connect(|| files.manifest(root_hash.as_ref().ok().copied()))?;
            self.lease = Some(lease);
            (files, release, None)
        } else {
            let root_hash = root_hash?;
            media.push(source::mount_iso(root_hash)?);
            let release = Files::Iso.manifest(Some(root_hash))?;
            // Only a card with a driver shows its MAC.
            self.loader
                .add_drivers(|| Files::Iso.read(*release.extras.get(NETWORK_DRIVERS).context(NETWORK_DRIVERS)?))?;
            self.settle()?;
            (Files::Iso, release, source::seed_on_iso(&hardware::marks()?)?)
        };
        if let Some((on_volume, disk)) = source::seed_on_volume()? {
            media.push(disk);
            seed.get_or_insert(on_volume);
        }
        if let Some(url) = seed::named_url().filter(|_| seed.is_none()) {
            self.lease = None;
            let (lease, fetched) = link::connect(|| Seed::from_url(&Fetcher::new(&[]), &url))?;
            (self.lease, seed) = (Some(lease), Some(fetched));
        }
        let metadata =
            seed.as_ref().map(|seed| nocloud::parse(seed.user_data())).transpose().context("the user-data")?;
        let node = metadata.map(|metadata| metadata.settings.node);
        self.status.name = node.as_ref().map_or_default(|node| node.name.to_string());
        let storage = node.map_or_default(|node| node.storage);
        Ok(Job { release, files, storage, disks: list_disks(&media), seed, reinstall: false })
    }

    fn settle(&mut self) -> Result<()> {
        let (mut seen, mut since) = ((Vec::new(), 0), Instant::now());
        loop {
            self.loader.load_drivers()?;
            let now = (disks::devices(), hardware::cards()?.len());
            if now != seen {
                (seen, since) = (now, Instant::now());
            } else if since.elapsed() > QUIET {
                self.screen.show(&self.status);
                return Ok(());
            }
            thread::sleep(Duration::from_millis(200));
        }
    }

    fn keep_lease(&mut self) -> Result<()> {
        self.lease.as_mut().map_or(Ok(()), Lease::keep)
    }

    /// While a failure is tried again, only what gets further than it is news.
    fn step(&mut self, step: &str) {
        if self.status.step == step || (self.status.error.is_some() && ["hardware", "disk"].contains(&step)) {
            return;
        }
        step.clone_into(&mut self.status.step);
        self.screen.show(&self.status);
        self.report(step.to_owned());
    }

    /// The install does not depend on being watched.
    fn report(&self, news: String) {
        if let Some(server) = self.server.as_ref().filter(|_| self.lease.is_some()) {
            server.ask(Ask::Report(news)).ok();
        }
    }
}

/// `media` are the disks that the release or the metadata came from. The firmware may have started yet another.
fn list_disks(media: &[PathBuf]) -> Vec<Disk> {
    let (port, mut all) = (Origin::port(), disks::list());
    for disk in all.iter_mut().filter(|disk| matches!(disk.holds, Holding::Other(_))) {
        let device = Path::new("/sys/block").join(&disk.name).canonicalize().unwrap_or_default();
        if media.iter().any(|it| it.ends_with(&disk.name))
            || port.as_ref().is_some_and(|port| port.leads_to_disk(&device))
        {
            disk.holds = Holding::BootMedium;
        }
    }
    all
}
