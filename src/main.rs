//! The `leat` command.

mod client;
mod crds;
mod data_folder;
mod events;
mod init;
mod listen;
mod logging;
mod poster;
mod pull;
mod remove_finalizers;
mod restore;
mod send;
mod serve;
mod signals;
mod units;
mod validate;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::client::operations;

/// Knative in one binary: a durable CloudEvents broker, with or without Kubernetes.
#[derive(Debug, Parser)]
#[command(name = "leat", version, max_term_width = 100)]
enum Command {
    /// Write a manifest to start from
    Init(init::Options),
    /// Run the server
    Serve(Box<serve::Options>),
    /// Check manifests without a server
    Validate(validate::Options),
    /// Post events
    Send(send::Options),
    /// Run a sink that prints what it gets
    Listen(listen::Options),
    /// Fetch a PullSink's events, and print them or hand them to a local server
    Pull(pull::Options),
    /// Create or update resources on a running server
    Apply(client::apply::Options),
    /// Show what applying manifests would change, and which events each Trigger would gain or lose
    Diff(operations::diff::Options),
    /// List resources
    Get(client::get::Options),
    /// Show resources in full, with their conditions and Events
    Describe(client::describe::Options),
    /// Delete resources, with their undelivered events
    Delete(client::delete::Options),
    /// Show each subscriber's backlog, retries and dead letters
    Status(operations::status::Options),
    /// Find retained events and dead letters by their content
    Search(operations::search::Options),
    /// Show what has become of an event
    Trace(operations::trace::Options),
    /// List one subscriber's attempts, each with its time, status and duration
    History(operations::history::Options),
    /// Say which Triggers would take an event, and why the others would not
    Explain(Box<operations::explain::Options>),
    /// Print a Broker's or a Channel's events as they arrive
    Tail(operations::tail::Options),
    /// List, show, redrive, purge or export dead letters
    #[command(subcommand)]
    Dlq(operations::dlq::Command),
    /// Deliver retained events again to one subscriber
    Replay(operations::replay::Options),
    /// List or cancel redrives and replays
    Jobs(operations::jobs::Options),
    /// Remove the events that match from everything that the server keeps
    Erase(operations::erase::Options),
    /// Have a subscriber's events wait
    Pause(operations::pause::Options),
    /// Deliver to a paused subscriber again
    Resume(operations::pause::Options),
    /// Look for anything that is wrong, and say what to do about it
    Doctor(operations::doctor::Options),
    /// Print a link that signs in to the console
    Console(operations::console::Options),
    /// Print what a Service's programs have written
    Logs(client::logs::Options),
    /// Show or change how a Service's traffic is split among its Revisions
    Traffic(client::traffic::Options),
    /// Send all of a Service's traffic to an earlier Revision
    Rollback(client::traffic::RollbackOptions),
    /// Replace the API's tokens, and sign every console out
    RotateTokens(client::ConnectOptions),
    /// Copy a running server's data folder into a file
    Backup(client::backup::Options),
    /// Make a data folder from a backup
    Restore(restore::Options),
    /// Check a data folder for damage, without changing it
    Verify(verify::Options),
    /// Print the CustomResourceDefinitions that a cluster needs
    Crds(crds::Options),
    /// Take Leat's finalizers off a cluster's resources, once Leat has been stopped there
    RemoveFinalizers(remove_finalizers::Options),
    /// Write the manual pages into a folder
    #[command(hide = true)]
    ManualPages { folder: std::path::PathBuf },
    /// Hold an instance's network for the server that started it
    #[command(hide = true)]
    Relay {
        /// Only delete what is in the shared folder
        #[arg(long)]
        empty: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    // A broken pipe is not a failure: a reader such as `head` has read all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let lines: Vec<_> =
        format!("{error:#}").lines().map(|line| leat_event::Printable(line).to_string()).collect();
    let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
    ExitCode::FAILURE
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Init(options) => init::run(options),
        Command::Verify(options) => verify::run(options),
        Command::Crds(options) => crds::run(options),
        Command::RemoveFinalizers(options) => block_on(remove_finalizers::run(options)),
        Command::RotateTokens(options) => block_on(client::rotate::run(options)),
        Command::ManualPages { folder } => {
            Ok(clap_mangen::generate_to(Command::command(), folder)?)
        }
        Command::Relay { empty: false } => Ok(leat_serving::relay()?),
        Command::Relay { empty: true } => Ok(leat_serving::empty_relay_folder()?),
        Command::Serve(options) => block_on(serve::run(*options)),
        Command::Validate(options) => validate::run(options),
        Command::Send(options) => block_on(send::run(options)),
        Command::Listen(options) => block_on(listen::run(options)),
        Command::Pull(options) => block_on(pull::run(options)),
        Command::Apply(options) => block_on(client::apply::run(options)),
        Command::Get(options) => block_on(client::get::run(options)),
        Command::Describe(options) => block_on(client::describe::run(options)),
        Command::Delete(options) => block_on(client::delete::run(options)),
        Command::Status(options) => block_on(operations::status::run(options)),
        Command::Search(options) => block_on(operations::search::run(options)),
        Command::History(options) => block_on(operations::history::run(options)),
        Command::Diff(options) => block_on(operations::diff::run(options)),
        Command::Erase(options) => block_on(operations::erase::run(options)),
        Command::Backup(options) => block_on(client::backup::run(options)),
        Command::Restore(options) => restore::run(options),
        Command::Jobs(options) => block_on(operations::jobs::run(options)),
        Command::Trace(options) => block_on(operations::trace::run(options)),
        Command::Explain(options) => block_on(operations::explain::run(*options)),
        Command::Tail(options) => block_on(operations::tail::run(options)),
        Command::Dlq(command) => block_on(operations::dlq::run(command)),
        Command::Replay(options) => block_on(operations::replay::run(options)),
        Command::Pause(options) => block_on(operations::pause::run(options, true)),
        Command::Resume(options) => block_on(operations::pause::run(options, false)),
        Command::Doctor(options) => block_on(operations::doctor::run(options)),
        Command::Console(options) => block_on(operations::console::run(options)),
        Command::Logs(options) => block_on(client::logs::run(options)),
        Command::Traffic(options) => block_on(client::traffic::run(options)),
        Command::Rollback(options) => block_on(client::traffic::roll_back(options)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "leat", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // A name look-up or a write to a stalled terminal must not hold up the exit.
    runtime.shutdown_background();
    result
}
