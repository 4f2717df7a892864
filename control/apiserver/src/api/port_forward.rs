//! Serves `kubectl port-forward`. For each connection, the client opens a stream for errors and then one for data.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::UPGRADE;
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use leat_resources::Key;
use leat_resources::kinds::POD;
use leat_serving::Workload;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::logs::owner_of;
use super::spdy::{Codec, Frame, frame};
use super::{Api, ApiError};
use crate::store::StoreError;

const PROTOCOL: &str = "SPDY/3.1";
const MAX_STREAMS: usize = 256;
const QUEUED_FRAMES: usize = 4;
const CHUNK_BYTES: usize = 32 * 1024;

pub(super) fn serve(
    api: &Api,
    key: Key,
    request: Request,
    stop: CancellationToken,
) -> Result<Response, ApiError> {
    let pod = api.store.get(&key).filter(|pod| pod.kind == &POD);
    let workload = pod.and_then(|pod| api.serving.workload(&owner_of(&pod)?.to_string()));
    let workload = workload.ok_or_else(|| StoreError::NotFound(key.clone()))?;
    // kubectl tries a WebSocket first, and then this.
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != PROTOCOL) {
        return Err(ApiError::bad_request(format!("ports are forwarded only over {PROTOCOL}")));
    }
    tokio::spawn(stop.run_until_cancelled_owned(async move {
        let upgraded = hyper::upgrade::on(request).await.ok()?;
        forward(TokioIo::new(upgraded), workload, key.name).await.ok()
    }));
    let headers = [
        ("connection", "Upgrade"),
        ("upgrade", PROTOCOL),
        ("x-stream-protocol-version", "portforward.k8s.io"),
    ];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn forward(
    client: impl AsyncRead + AsyncWrite,
    workload: Arc<Workload>,
    instance: String,
) -> io::Result<()> {
    let ((mut reader, mut writer), (frames, mut queued)) =
        (tokio::io::split(client), mpsc::channel::<Vec<u8>>(QUEUED_FRAMES));
    let writing = async {
        while let Some(frame) = queued.recv().await {
            writer.write_all(&frame).await?;
            writer.flush().await?;
        }
        Ok(())
    };
    let reading = async {
        let (mut codec, mut connections) = (Codec::new(), JoinSet::new());
        let (mut error_streams, mut inputs) =
            (HashMap::new(), HashMap::<u32, mpsc::Sender<Vec<u8>>>::new());
        while connections.len() + error_streams.len() <= MAX_STREAMS {
            match codec.read(&mut reader).await? {
                Frame::Open { stream, mut headers } => {
                    while connections.try_join_next().is_some() {}
                    inputs.retain(|_, input| !input.is_closed());
                    let _ = frames.send(codec.reply(stream)?).await;
                    let [kind, id, port] = ["streamtype", "requestid", "port"]
                        .map(|name| headers.remove(name).unwrap_or_default());
                    if kind == "error" {
                        error_streams.insert(id, stream);
                    } else if let Some(errors) = error_streams.remove(&id) {
                        let (sender, input) = mpsc::channel(QUEUED_FRAMES);
                        inputs.insert(stream, sender);
                        let (workload, instance, frames) =
                            (workload.clone(), instance.clone(), frames.clone());
                        connections.spawn(async move {
                            let far = workload.dial(&instance, port.parse().unwrap_or(0)).await;
                            let failure = far.as_ref().err().map(|cause| {
                                format!("cannot connect to port {port} of {instance}: {cause}")
                            });
                            if let Ok(far) = far {
                                let _ = pipe(far, stream, input, &frames).await;
                            }
                            let last = [
                                frame(stream, true, &[]),
                                frame(errors, true, failure.unwrap_or_default().as_bytes()),
                            ];
                            frames.send(last.concat()).await
                        });
                    }
                }
                Frame::Data { stream, bytes, is_last } => {
                    if let Some(input) = inputs.get(&stream) {
                        let _ = input.send(bytes).await;
                    }
                    is_last.then(|| inputs.remove(&stream));
                }
                Frame::Reset { stream } => drop(inputs.remove(&stream)),
                Frame::Ping(frame) => drop(frames.send(frame).await),
                Frame::Other => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = writing => ended,
        ended = reading => ended,
    }
}

/// Carries one connection, until the instance has closed it.
async fn pipe(
    mut far: TcpStream,
    stream: u32,
    mut input: mpsc::Receiver<Vec<u8>>,
    frames: &mpsc::Sender<Vec<u8>>,
) -> io::Result<()> {
    let (mut from, mut to) = far.split();
    let inward = async {
        while let Some(bytes) = input.recv().await {
            to.write_all(&bytes).await?;
        }
        to.shutdown().await?;
        std::future::pending().await
    };
    let outward = async {
        let mut chunk = vec![0; CHUNK_BYTES];
        while let count @ 1.. = from.read(&mut chunk).await? {
            frames.send(frame(stream, false, &chunk[..count])).await.map_err(io::Error::other)?;
        }
        Ok(())
    };
    tokio::select! {
        ended = inward => ended,
        ended = outward => ended,
    }
}
