//! Limits the time and the memory of one evaluation. The evaluator can be cancelled between steps but
//! does not measure its memory, so the allocator counts for it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::time::Duration;

use jsonata_core::evaluator::{CancelToken, EvaluatorError, EvaluatorOptions};
use rustix::time::{ClockId, clock_gettime};

const TIME: Duration = Duration::from_secs(1);
pub(crate) const MEMORY_BYTES: usize = 64 * 1024 * 1024;
const MAX_DEPTH: usize = 1000;
const MAX_SEQUENCE: usize = 1_000_000;

thread_local! {
    /// The bytes that the thread's evaluation may still take. Elsewhere nothing is counted.
    static LEFT: Cell<Option<isize>> = const { Cell::new(None) };
    static TOKEN: RefCell<Option<CancelToken>> = const { RefCell::new(None) };
}

pub(crate) fn out_of_memory() -> String {
    format!("it needs over {} MiB of memory", MEMORY_BYTES >> 20)
}

/// Runs an evaluation within the budget.
pub(crate) fn within<T>(
    evaluate: impl Fn(EvaluatorOptions) -> Result<T, EvaluatorError>,
) -> Result<T, String> {
    let mut timeout = TIME + TIME / 2;
    loop {
        let (meter, began) = (Meter::start(), processor_time());
        let result = evaluate(EvaluatorOptions {
            timeout_ms: Some(timeout.as_millis() as u64),
            cancel: Some(meter.0.clone()),
            max_stack_depth: Some(MAX_DEPTH),
            max_sequence_length: Some(MAX_SEQUENCE),
        });
        match result {
            Ok(value) => return Ok(value),
            Err(_) if meter.0.is_cancelled() => return Err(out_of_memory()),
            Err(error) if error.code() != Some("D1012") => {
                return Err(format!("{:.300}", error.message()));
            }
            Err(_) if processor_time().saturating_sub(began) >= TIME => {
                return Err(format!("it takes over {TIME:?}"));
            }
            // The evaluator goes by the clock, and a busy machine must make no dead letters.
            Err(_) => timeout = timeout.saturating_mul(2),
        }
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Counts this thread's allocations until it is dropped.
struct Meter(CancelToken);

impl Meter {
    fn start() -> Self {
        let token = CancelToken::new();
        TOKEN.set(Some(token.clone()));
        LEFT.set(Some(MEMORY_BYTES as isize));
        Self(token)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        LEFT.set(None);
    }
}

#[inline]
fn count(bytes: isize) {
    if let Some(left) = LEFT.get() {
        LEFT.set(Some(left.saturating_sub(bytes)));
        if left < bytes {
            cancel();
        }
    }
}

#[cold]
fn cancel() {
    TOKEN.with_borrow(|token| token.iter().for_each(CancelToken::cancel));
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: Each call goes to the system's allocator unchanged. `count` neither allocates nor panics: it
// reads `TOKEN` only while a `Meter` exists, which has set that and does not borrow it.
#[expect(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        unsafe { System.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { System.dealloc(block, layout) }
    }
}
