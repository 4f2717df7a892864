//! Keeps glibc's allocator from holding memory that nothing uses. Elsewhere this does nothing.
//!
//! glibc raises its `mmap` threshold as large blocks are freed, and then takes such blocks from the
//! heap, where they stay resident after use. A start frees many, and so do the largest events.

/// Makes glibc map every large block separately. Call this first.
pub fn begin() {
    map_from(512 * 1024, false);
}

/// Raises the `mmap` threshold and releases free memory. Call this once startup is over. Events of
/// up to a mebibyte then come from the heap, which is faster.
pub fn settle() {
    map_from(2 * 1024 * 1024, true);
}

/// Releases free memory, which takes milliseconds. Call this before making very many small blocks on a
/// blocking thread: each thread has a heap of its own, and cannot use what the others have freed.
pub fn release() {
    settle();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
fn map_from(bytes: i32, trims: bool) {
    // SAFETY: these take no pointer, and lock what they change.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, bytes);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 * bytes);
        if trims {
            libc::malloc_trim(0);
        }
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn map_from(_: i32, _: bool) {}
