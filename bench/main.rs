//! Measures Leat beside nginx, and prints a table. `docs/performance.md` gives the method.
//!
//! `cargo bench` runs every case; `cargo bench -- WORD` runs those whose name has it.

mod cases;
mod kafka;
mod rig;
mod serving;
mod trace;

use anyhow::Result;

use self::rig::Rig;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let [_, flag, bootstrap] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == kafka::BARE
    {
        return kafka::bare_client(bootstrap).await;
    }
    let word = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let rig = Rig::start().await?;
    println!("| Case | Result |\n|---|---|");
    if "relay".contains(&word) {
        cases::relay(&rig).await?;
    }
    if "kafka".contains(&word) {
        kafka::run(&rig).await?;
    }
    if "serving".contains(&word) {
        serving::run(&rig).await?;
    }
    if "backlog".contains(&word) {
        cases::backlog(&rig).await?;
    }
    if "trace".contains(&word) {
        trace::run(&rig).await?;
    }
    if "control".contains(&word) {
        cases::control(&rig).await?;
    }
    Ok(())
}
