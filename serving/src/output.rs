//! What a workload's instances have printed lately.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::watch;

const KEPT_BYTES: usize = 256 * 1024;
const FINISHED_BYTES: usize = 32 * 1024;
/// A longer line is kept as several.
const LINE_BYTES: u64 = 8 * 1024;
const LINE_OVERHEAD: usize = 64;

#[derive(Debug, Clone)]
pub struct Line {
    /// The line's number in the workload's output, counted from 1.
    pub number: u64,
    pub at: Timestamp,
    pub origin: Origin,
    pub text: Arc<str>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Origin {
    pub instance: Arc<str>,
    /// How often the instance had been restarted.
    pub run: u32,
    /// This is empty if the instance has only one container.
    pub container: Arc<str>,
}

#[derive(Debug)]
pub struct Output {
    kept: Mutex<Kept>,
    printed: watch::Sender<()>,
}

#[derive(Debug, Default)]
struct Kept {
    lines: VecDeque<Line>,
    bytes: usize,
    count: u64,
}

impl Output {
    pub(crate) fn new(printed: watch::Sender<()>) -> Self {
        Self { kept: Mutex::default(), printed }
    }

    pub fn after(&self, number: u64) -> Vec<Line> {
        let lines = &self.kept.lock().lines;
        lines.range(lines.partition_point(|line| line.number <= number)..).cloned().collect()
    }

    /// Returns the last `count` lines that are not blank, as one.
    pub(crate) fn last_lines(&self, origin: &Origin, count: usize) -> String {
        let lines = &self.kept.lock().lines;
        let texts =
            lines.iter().rev().filter(|line| line.origin == *origin).map(|line| line.text.trim());
        let mut last = Vec::from_iter(texts.filter(|text| !text.is_empty()).take(count));
        last.reverse();
        last.join(" ")
    }

    /// Keeps only the end, for a workload that prints no more.
    pub(crate) fn shorten(&self) {
        let kept = &mut *self.kept.lock();
        kept.trim_to(FINISHED_BYTES);
        kept.lines.shrink_to_fit();
    }

    /// Stores each line that is read from `pipe`, and returns when the pipe ends.
    pub(crate) async fn collect(&self, pipe: impl AsyncRead + Unpin, origin: Origin) {
        let (mut pipe, mut bytes) = (BufReader::new(pipe), Vec::new());
        while let Ok(1..) = (&mut pipe).take(LINE_BYTES).read_until(b'\n', &mut bytes).await {
            let text: Arc<str> =
                String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).into();
            bytes.clear();
            self.push(origin.clone(), text);
            tokio::task::consume_budget().await;
        }
    }

    fn push(&self, origin: Origin, text: Arc<str>) {
        let kept = &mut *self.kept.lock();
        (kept.count, kept.bytes) = (kept.count + 1, kept.bytes + text.len() + LINE_OVERHEAD);
        kept.lines.push_back(Line { number: kept.count, at: Timestamp::now(), origin, text });
        kept.trim_to(KEPT_BYTES);
        self.printed.send_replace(());
    }
}

impl Kept {
    fn trim_to(&mut self, bytes: usize) {
        while self.bytes > bytes
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.text.len() + LINE_OVERHEAD;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn endless_output_stays_within_its_bound() {
        let output = Output::new(watch::Sender::new(()));
        let text = [vec![b'x'; 4 * KEPT_BYTES], b"\nlast \xff\r\n\n".to_vec()].concat();
        output.collect(&text[..], Origin::default()).await;
        assert!(output.after(0).iter().map(|line| line.text.len()).sum::<usize>() <= KEPT_BYTES);
        assert_eq!(output.last_lines(&Origin::default(), 1), "last \u{fffd}");
    }
}
