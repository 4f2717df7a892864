//! What a workload's instances have printed lately.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::watch;

const KEPT_BYTES: usize = 256 * 1024;
/// A longer line is kept as several.
const LINE_BYTES: u64 = 8 * 1024;
const LINE_OVERHEAD: usize = 64;

#[derive(Debug, Clone)]
pub struct Line {
    /// The line's number in the workload's output, counted from 1.
    pub number: u64,
    pub at: Timestamp,
    pub instance: Arc<str>,
    /// How often the instance had been restarted.
    pub run: u32,
    pub text: Arc<str>,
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

    pub(crate) fn last_line(&self, instance: &str, run: u32) -> Option<Arc<str>> {
        let is_of_run = |line: &&Line| &*line.instance == instance && line.run == run;
        let lines = &self.kept.lock().lines;
        lines
            .iter()
            .filter(is_of_run)
            .map(|line| line.text.clone())
            .rfind(|text| !text.trim().is_empty())
    }

    /// Stores each line that is read from `pipe`, and returns when the pipe ends.
    pub(crate) async fn collect(
        &self,
        pipe: impl AsyncRead + Unpin,
        instance: &Arc<str>,
        run: u32,
    ) {
        let (mut pipe, mut bytes) = (BufReader::new(pipe), Vec::new());
        while let Ok(1..) = (&mut pipe).take(LINE_BYTES).read_until(b'\n', &mut bytes).await {
            let text: Arc<str> =
                String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).into();
            bytes.clear();
            self.push(instance.clone(), run, text);
            tokio::task::consume_budget().await;
        }
    }

    fn push(&self, instance: Arc<str>, run: u32, text: Arc<str>) {
        let Kept { lines, bytes, count } = &mut *self.kept.lock();
        (*count, *bytes) = (*count + 1, *bytes + text.len() + LINE_OVERHEAD);
        lines.push_back(Line { number: *count, at: Timestamp::now(), instance, run, text });
        while *bytes > KEPT_BYTES
            && let Some(oldest) = lines.pop_front()
        {
            *bytes -= oldest.text.len() + LINE_OVERHEAD;
        }
        self.printed.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn endless_output_stays_within_its_bound() {
        let output = Output::new(watch::Sender::new(()));
        let text = [vec![b'x'; 4 * KEPT_BYTES], b"\nlast \xff\r\n\n".to_vec()].concat();
        output.collect(&text[..], &"a".into(), 0).await;
        assert!(output.after(0).iter().map(|line| line.text.len()).sum::<usize>() <= KEPT_BYTES);
        assert_eq!(output.last_line("a", 0).as_deref(), Some("last \u{fffd}"));
    }
}
