//! Work that events depend on. If it panics, the process exits, since it would otherwise go on
//! accepting events and look healthy while it delivers none. Its state may be half changed by then,
//! so the work is not restarted in place; a new process recovers as it does after a crash.

use std::any::Any;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_util::FutureExt;
use tokio::task::JoinHandle;

/// `EX_SOFTWARE` in sysexits.h.
const EXIT_CODE: i32 = 70;

pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(task(work))
}

pub fn task<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    AssertUnwindSafe(work).catch_unwind().map(|result| result.unwrap_or_else(|panic| exit(&*panic)))
}

/// Runs blocking work, such as the body of a thread.
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| exit(&*panic))
}

fn exit(panic: &(dyn Any + Send)) -> ! {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    // The log is written by another thread, which may not get its turn before the exit.
    let _ = writeln!(
        std::io::stderr(),
        "error: a task that events depend on has panicked: {text}; start Leat again, and please report this bug"
    );
    std::process::exit(EXIT_CODE)
}

#[cfg(test)]
mod tests {
    const NAME: &str = "vital::tests::a_panic_ends_the_process_and_says_so";

    #[tokio::test]
    async fn a_panic_ends_the_process_and_says_so() {
        if std::env::var_os("IS_CHILD").is_some() {
            let _ = super::spawn(async { panic!("on purpose") }).await;
            return;
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", NAME]).env("IS_CHILD", "1").output().unwrap();
        assert_eq!(output.status.code(), Some(super::EXIT_CODE));
        assert!(String::from_utf8_lossy(&output.stderr).contains("has panicked: on purpose"));
    }
}
