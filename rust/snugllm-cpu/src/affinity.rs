//! Pins threads to cores. Only Linux can; elsewhere pinning reports failure.

/// Holds the current thread on one core, and frees it again when dropped.
pub(crate) struct Pinned {
    #[cfg(target_os = "linux")]
    before: libc::cpu_set_t,
}

impl Pinned {
    #[cfg(target_os = "linux")]
    pub fn to(core: usize) -> Option<Self> {
        const BYTES: usize = size_of::<libc::cpu_set_t>();
        if core >= 8 * BYTES {
            return None;
        }
        // SAFETY: a zeroed set is the empty set, `core` lies within one, and both calls are given
        // the true size of theirs.
        unsafe {
            let (mut before, mut wanted) = (std::mem::zeroed(), std::mem::zeroed());
            libc::CPU_SET(core, &mut wanted);
            let pinned = libc::sched_getaffinity(0, BYTES, &mut before) == 0
                && libc::sched_setaffinity(0, BYTES, &wanted) == 0;
            pinned.then(|| Self { before })
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn to(_core: usize) -> Option<Self> {
        None
    }
}

#[cfg(target_os = "linux")]
impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the set is initialised, and the size is its own.
        unsafe { libc::sched_setaffinity(0, size_of_val(&self.before), &self.before) };
    }
}
