use std::fmt;

/// Why a program does not work, as a condition's reason and message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkloadFailure {
    pub reason: FailureReason,
    pub message: String,
}

/// The names are those that Knative and Kubernetes put in a condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureReason {
    ExitCode(i32),
    Unhealthy,
    ContainerMissing,
    CreateContainerError,
    CreateContainerConfigError,
    NoContainerEngine,
    ProgressDeadlineExceeded,
    BackoffLimitExceeded,
    DeadlineExceeded,
}

impl WorkloadFailure {
    pub fn new(reason: FailureReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl FailureReason {
    /// Whether the program or its image is at fault, and not what it was to run on.
    pub fn is_the_program(self) -> bool {
        matches!(self, Self::ExitCode(_) | Self::Unhealthy | Self::ContainerMissing)
    }
}

impl fmt::Display for FailureReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ExitCode(code) => write!(f, "ExitCode{code}"),
            other => write!(f, "{other:?}"),
        }
    }
}
