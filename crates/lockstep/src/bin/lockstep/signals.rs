//! Ctrl-C, SIGTERM and SIGHUP: clean up, and end at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};

/// What shells report for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// Set by the signal itself, and so before the thread that cleans up has woken.
static SIGNALLED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// If the handlers cannot be set, a signal just ends the process, and the next conversion into the folder cleans up.
pub fn handle() {
    if ctrlc::set_handler(|| exit()).is_ok() && cfg!(unix) {
        for signal in [SIGINT, SIGTERM] {
            // This keeps calling the handler above.
            signal_hook::flag::register(signal, Arc::clone(&SIGNALLED)).ok();
        }
    }
}

/// Call it before reporting anything. A terminal's Ctrl-C also ends the libtorch worker, which is not worth an error.
pub fn exit_if_signalled() {
    if SIGNALLED.load(Ordering::SeqCst) {
        exit();
    }
}

fn exit() -> ! {
    lockstep::prepare_to_exit();
    // `process::exit` would run ONNX Runtime's destructors while other threads are still inside it, and crash.
    signal_hook::low_level::exit(INTERRUPTED)
}
