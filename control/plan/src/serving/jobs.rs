//! The Jobs that a JobSink makes.

use leat_resources::kinds::JOB;
use leat_resources::kinds::jobs::{JobSinkSpec, SINK_LABEL};
use leat_resources::{Admitted, Key, Object};
use serde_json::json;
use uuid::Uuid;

/// The Job for the event with that source and id. Its name fits into a label.
pub fn job_key(sink: &Key, source: &str, id: &str) -> Key {
    let hash =
        Uuid::new_v5(&Uuid::NAMESPACE_URL, json!([sink.name, source, id]).to_string().as_bytes());
    let start = format!("{:.30}", sink.name);
    Key::new(&JOB, &sink.namespace, &format!("{}-{}", start.trim_end_matches('.'), hash.simple()))
}

pub fn new_job(sink: &Admitted, key: &Key) -> Object {
    let (mut job, template) = (Object::new(key), sink.spec::<JobSinkSpec>().job.metadata);
    job.content.extend(sink.get("spec.job.spec").map(|spec| ("spec".into(), spec.clone())));
    (job.metadata.labels, job.metadata.annotations) = (template.labels, template.annotations);
    job.metadata.labels.insert(SINK_LABEL.into(), sink.metadata.name.clone());
    job.metadata.owner_references.push(sink.as_owner());
    job
}
