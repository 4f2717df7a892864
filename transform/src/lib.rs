//! Reshapes events with JSONata, within a budget of time and memory.

mod budget;
mod distinct;
mod document;
mod events;
mod expression;
mod guards;
mod numbers;

pub use events::Plain;
pub use expression::Expression;

#[cfg(test)]
mod tests;
