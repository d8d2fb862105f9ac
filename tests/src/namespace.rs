//! Private network and mount namespaces, and the identity that programs have in them.
//!
//! Root makes the namespaces directly and runs programs as `nobody`. Anyone else makes them inside a user namespace
//! and stays who they are, with capabilities only for the commands that set up the network.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Gid, Signal, Uid, chdir, getegid, geteuid, set_parent_process_death_signal};
use rustix::thread::{
    CapabilitySet, UnshareFlags, capabilities, clear_ambient_capability_set, configure_capability_in_ambient_set,
    move_into_link_name_space, set_capabilities, set_thread_gid, set_thread_groups, set_thread_uid, unshare_unsafe,
};

const NOBODY: u32 = 65534;
/// A second unprivileged user, whom only root can become.
pub(crate) const STRANGER: u32 = 65533;

/// The user and group that programs run as, where they differ from ours.
pub(crate) fn other_user() -> Option<u32> {
    geteuid().is_root().then_some(NOBODY)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Privilege {
    None,
    /// None, and another user than the other programs.
    Stranger,
    /// May configure the namespace's network and mounts, and capture packets.
    Admin,
    /// Ours, unchanged.
    Caller,
}

pub(crate) struct Namespace {
    /// A process inside that gives the namespace a pid, and ends when its input closes.
    holder: Child,
    user: Option<Arc<File>>,
    network: Arc<File>,
    mounts: Arc<File>,
}

impl Namespace {
    /// With a `sibling`, the two have one administrator, who can therefore link them.
    pub(crate) fn new(sibling: Option<&Namespace>) -> Self {
        let shared_user = sibling.and_then(|sibling| sibling.user.clone());
        let new_user = sibling.is_none() && !geteuid().is_root();
        let mut flags = UnshareFlags::NEWNET | UnshareFlags::NEWNS;
        flags.set(UnshareFlags::NEWUSER, new_user);

        let mut command = Command::new("cat");
        let user = shared_user.clone();
        let isolate = move || {
            if let Some(user) = &user {
                move_into_link_name_space(user.as_fd(), None)?;
            }
            // SAFETY: the descriptor table stays as it is, and the forked child has one thread.
            unsafe { unshare_unsafe(flags) }?;
            mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            // A sysfs shows the interfaces of whoever mounted it.
            Ok(mount(c"sysfs", c"/sys", c"sysfs", MountFlags::RDONLY, None)?)
        };
        // SAFETY: the closure makes only system calls.
        unsafe { command.pre_exec(isolate) };
        let holder = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let holder = holder.expect("cannot make namespaces: run the tests as root, or allow user namespaces");

        let proc = Path::new("/proc").join(holder.id().to_string());
        let open = |kind| Arc::new(File::open(proc.join("ns").join(kind)).expect("the holder is alive"));
        if new_user {
            let identity = |id: u32| format!("{id} {id} 1");
            let (uid, gid) = (identity(geteuid().as_raw()), identity(getegid().as_raw()));
            for (file, text) in [("setgroups", "deny"), ("uid_map", &uid), ("gid_map", &gid)] {
                std::fs::write(proc.join(file), text).expect("a user may map their own id");
            }
        }
        let user = if new_user { Some(open("user")) } else { shared_user };
        Self { user, network: open("net"), mounts: open("mnt"), holder }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.holder.id()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.holder.wait();
    }
}

/// Makes `command` start in `folder` inside `namespace`, and die with the thread that spawns it.
pub(crate) fn confine(command: &mut Command, namespace: Option<&Namespace>, privilege: Privilege, folder: &Path) {
    let entrances: Vec<Arc<File>> = namespace
        .iter()
        .flat_map(|namespace| namespace.user.iter().chain([&namespace.network, &namespace.mounts]).cloned())
        .collect();
    let folder = std::ffi::CString::new(folder.as_os_str().as_encoded_bytes()).expect("a path has no NUL");
    let enter = move || {
        for entrance in &entrances {
            move_into_link_name_space(entrance.as_fd(), None)?;
        }
        chdir(folder.as_c_str())?;
        assume(privilege)?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(enter) };
}

fn become_user(id: u32) -> io::Result<()> {
    set_thread_groups(&[])?;
    set_thread_gid(Gid::from_raw(id))?;
    Ok(set_thread_uid(Uid::from_raw(id))?)
}

fn assume(privilege: Privilege) -> io::Result<()> {
    match (privilege, other_user()) {
        (Privilege::None, Some(id)) => become_user(id)?,
        (Privilege::Stranger, _) => become_user(STRANGER)?,
        (Privilege::None, None) => clear_ambient_capability_set()?,
        (Privilege::Admin, Some(_)) | (Privilege::Caller, _) => {}
        // Entering a user namespace grants every capability, but only ambient ones outlast exec.
        (Privilege::Admin, None) => {
            let mut sets = capabilities(None)?;
            sets.inheritable = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::SYS_ADMIN;
            set_capabilities(None, sets)?;
            for capability in sets.inheritable {
                configure_capability_in_ambient_set(capability, true)?;
            }
        }
    }
    Ok(())
}
