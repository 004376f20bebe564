//! Both runtimes allocate through glibc, whose page faults can cost as much as their arithmetic. It is tuned only
//! through a variable that it reads as a process starts. Other systems ignore the variable.

use std::process::Command;

const VARIABLE: &str = "GLIBC_TUNABLES";
const HUGE_PAGES: &str = "glibc.malloc.hugetlb=1";
/// All threads and all sizes share one heap, which shrinks only once a gigabyte is free. So what is freed is used
/// again.
const ONE_HEAP: &str = "glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824";

/// For a process that runs libtorch. It also keeps freed tensors' memory for the next ones, since it has no arena.
pub fn tune_for_tensors(command: &mut Command) {
    // An idle OpenMP thread spins for about 2 ms. Waking one between two operators can cost more than they do, and the
    // usual time would take the cores from ONNX Runtime.
    command.env("GOMP_SPINCOUNT", "100000").env("KMP_BLOCKTIME", "1");
    // oneDNN and torch each keep a kernel for the last 1,024 shapes, and nearly every batch of samples has new ones.
    command.env("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64").env("LRU_CACHE_CAPACITY", "64");
    command.env(
        VARIABLE,
        format!("{HUGE_PAGES}:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=134217728"),
    );
}

/// Replaces this process with one that has huge pages and one heap, unless the user tunes glibc. If it cannot, this one
/// goes on.
pub fn restart_with_huge_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if let (None, Ok(program)) = (std::env::var_os(VARIABLE), std::env::current_exe()) {
        use std::os::unix::process::CommandExt;
        drop(
            Command::new(program)
                .args(std::env::args_os().skip(1))
                .env(VARIABLE, format!("{HUGE_PAGES}:{ONE_HEAP}"))
                .exec(),
        );
    }
}

/// Below this many weights, clearing the unused part of huge pages costs more than their fewer faults save.
const HUGE_PAGES_FROM_WEIGHTS: usize = 1 << 25;

/// Switches huge pages on or off, in a process that was restarted with them and in those that it starts from now on.
pub fn fit_pages_to_model(weights: usize) {
    // A program that uses the library keeps its own settings.
    let was_restarted = std::env::var(VARIABLE).is_ok_and(|tunables| tunables.ends_with(ONE_HEAP));
    let is_small = weights < HUGE_PAGES_FROM_WEIGHTS;
    if was_restarted && cfg!(target_os = "linux") {
        tracing::debug!("the check uses {} pages", if is_small { "small" } else { "huge" });
        #[cfg(target_os = "linux")]
        rustix::thread::disable_transparent_huge_pages(is_small).ok();
    }
}
