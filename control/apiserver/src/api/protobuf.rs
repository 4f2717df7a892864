//! `kubectl create` sends core kinds as protobuf. The field numbers are those of Kubernetes'
//! `core/v1/generated.proto`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";

#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = 1)]
    type_meta: TypeMeta,
    #[prost(bytes, tag = 2)]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 1)]
    api_version: String,
    #[prost(string, tag = 2)]
    kind: String,
}

#[derive(Message)]
struct AnyObject {
    #[prost(message, required, tag = 1)]
    metadata: Metadata,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    generate_name: String,
    #[prost(string, tag = 3)]
    namespace: String,
    #[prost(string, tag = 6)]
    resource_version: String,
    #[prost(btree_map = "string, string", tag = 11)]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 12)]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct ConfigMap {
    #[prost(btree_map = "string, string", tag = 2)]
    data: BTreeMap<String, String>,
    #[prost(btree_map = "string, bytes", tag = 3)]
    binary_data: BTreeMap<String, Vec<u8>>,
    #[prost(bool, optional, tag = 4)]
    immutable: Option<bool>,
}

#[derive(Message)]
struct Secret {
    #[prost(btree_map = "string, bytes", tag = 2)]
    data: BTreeMap<String, Vec<u8>>,
    #[prost(string, tag = 3)]
    kind: String,
    #[prost(btree_map = "string, string", tag = 4)]
    string_data: BTreeMap<String, String>,
    #[prost(bool, optional, tag = 5)]
    immutable: Option<bool>,
}

pub(super) fn decode(bytes: &[u8]) -> Result<Value, String> {
    let Envelope { type_meta, raw } =
        read(bytes.strip_prefix(b"k8s\0").ok_or("lacks the Kubernetes prefix")?)?;
    let mut document = match type_meta.kind.as_str() {
        "Namespace" => json!({}),
        "ConfigMap" => {
            let ConfigMap { data, binary_data, immutable } = read(&raw)?;
            json!({"data": data, "binaryData": encode(binary_data), "immutable": immutable})
        }
        "Secret" => {
            let Secret { data, kind, string_data, immutable } = read(&raw)?;
            json!({
                "data": encode(data),
                "type": kind,
                "stringData": string_data,
                "immutable": immutable,
            })
        }
        other => {
            return Err(format!(
                "is a {other:?} in protobuf; send it as JSON, as `kubectl apply` does"
            ));
        }
    };
    let metadata = read::<AnyObject>(&raw)?.metadata;
    document["metadata"] = json!({
        "name": metadata.name,
        "generateName": metadata.generate_name,
        "namespace": metadata.namespace,
        "resourceVersion": metadata.resource_version,
        "labels": metadata.labels,
        "annotations": metadata.annotations,
    });
    document["apiVersion"] = type_meta.api_version.into();
    document["kind"] = type_meta.kind.into();
    Ok(document)
}

fn read<T: Message + Default>(bytes: &[u8]) -> Result<T, String> {
    T::decode(bytes).map_err(|error| format!("is not valid protobuf: {error}"))
}

fn encode(values: BTreeMap<String, Vec<u8>>) -> Option<BTreeMap<String, String>> {
    let encoded = values.into_iter().map(|(key, bytes)| (key, BASE64_STANDARD.encode(bytes)));
    Some(encoded.collect()).filter(|encoded: &BTreeMap<_, _>| !encoded.is_empty())
}
