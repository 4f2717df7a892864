//! Puts librdkafka's errors into words, and tells which of them pass by themselves.

use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};

use super::client::REQUEST_TIMEOUT;

/// Whether the error is usual while leaders and coordinators are being chosen.
pub(super) fn is_transient(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::NotLeaderForPartition
                | Code::LeaderNotAvailable
                | Code::FencedLeaderEpoch
                | Code::UnknownLeaderEpoch
                | Code::OffsetNotAvailable
                | Code::UnknownTopicOrPartition
                | Code::UnknownPartition
                | Code::NotCoordinator
                | Code::CoordinatorNotAvailable
                | Code::CoordinatorLoadInProgress
        )
    )
}

/// Whether the error means that a broker could not be reached.
pub(super) fn is_silence(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::OperationTimedOut
                | Code::TimedOutQueue
                | Code::DestroyBroker
                | Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::Authentication
                | Code::SSL
                | Code::WaitingForCoordinator
        )
    )
}

pub(super) fn is_denial(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::TopicAuthorizationFailed
                | Code::GroupAuthorizationFailed
                | Code::ClusterAuthorizationFailed
        )
    )
}

/// Repeats a blocking call while its error is transient, as after a topic is made.
pub(super) fn with_retries<T>(call: impl Fn() -> KafkaResult<T>) -> KafkaResult<T> {
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    loop {
        let result = call();
        if !result.as_ref().is_err_and(is_transient) || Instant::now() >= deadline {
            return result;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Extracts librdkafka's description of an error, without its codes. If Kafka has denied the
/// request, it adds the `rights` that the request needs.
pub(super) fn cause_of(error: &KafkaError, rights: &str) -> String {
    let text = error.rdkafka_error_code().map_or(error.to_string(), |code| code.to_string());
    let sentence = text.split_once(" (Local: ").or(text.split_once(" (Broker: "));
    let sentence = sentence.map_or(&*text, |(_, sentence)| sentence.trim_end_matches(')'));
    if is_denial(error) { format!("{sentence}; grant Leat {rights}") } else { sentence.to_owned() }
}
