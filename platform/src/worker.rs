//! A thread that takes its jobs in groups, so that one sync can serve them all.

use std::io;

use tokio::sync::{mpsc, oneshot, watch};

const QUEUE_LEN: usize = 1024;

/// The thread is gone, so the job has no result.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("a worker thread has stopped; see the log")]
pub struct Stopped;

#[derive(Debug)]
pub struct Worker<Job> {
    /// `None` tells the thread to end.
    jobs: mpsc::Sender<Option<Job>>,
    alive: watch::Receiver<()>,
}

impl<Job: Send + 'static> Worker<Job> {
    /// `run` gets whatever has queued up since its last call, in order. No timer is involved: a
    /// lone job runs at once.
    pub fn spawn(name: &str, mut run: impl FnMut(Vec<Job>) + Send + 'static) -> io::Result<Self> {
        let (jobs, mut queue) = mpsc::channel::<Option<Job>>(QUEUE_LEN);
        let (running, alive) = watch::channel(());
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let mut group = Vec::new();
            while queue.blocking_recv_many(&mut group, QUEUE_LEN) > 0 {
                if group.iter().any(Option::is_none) {
                    queue.close();
                }
                crate::vital::run(|| run(group.drain(..).flatten().collect()));
            }
            drop(run);
            drop(running);
        })?;
        Ok(Self { jobs, alive })
    }

    /// Queues a job and waits for its answer. Once queued, it runs even if the caller is cancelled.
    pub async fn ask<T>(&self, job: impl FnOnce(oneshot::Sender<T>) -> Job) -> Result<T, Stopped> {
        let (reply, answer) = oneshot::channel();
        self.jobs.send(Some(job(reply))).await.map_err(|_| Stopped)?;
        answer.await.map_err(|_| Stopped)
    }

    /// Returns once the queued jobs are done and all that the thread owned is dropped.
    pub async fn stop(&self) {
        let _ = self.jobs.send(None).await;
        let _ = self.alive.clone().changed().await;
    }
}
