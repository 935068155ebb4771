//! Decides which conditions are gates, and which loops have several passes to a body.
//!
//! A *gate* is a word that a helper sets in the place of a condition. The nodes behind it always
//! start, and return at once if it is zero. A helper behind a closed gate closes all that it sets,
//! so a node reads only its innermost gate.
//!
//! - A short IF loses its node, and its body stands behind a gate.
//! - A short loop that has no conditional node within it runs its first pass before its WHILE node,
//!   and has several passes in the body. Each of those but the first stands behind the loop's gate.
//!
//! A *cost* is the time that a closed gate wastes, counted in small kernels.

use crate::{
    op::ConditionalKind,
    program::{NodeId, Op, Program, Rule, Setter},
};

/// The cost of a conditional node that runs no body.
const NODE_COST: u64 = 7;
/// The most behind a gate, so that a branch which is not taken takes about as long as with its
/// node.
const MAX_COST: u64 = 8;
/// A guard is closed only after a yield. No step that costs more stands behind any gate.
pub(crate) const MAX_GUARD_COST: u64 = 32;
/// The most for the passes that a body has left when its loop ends.
const MAX_SPARE_COST: u64 = 12;
const MAX_PASSES: u64 = 4;

/// Why a conditional node stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hindrance {
    Switch,
    Long,
    /// This step cannot stand behind a gate.
    Step(NodeId),
    /// It holds a loop that no helper starts, so none could keep it from starting.
    SelfStarting,
    /// It is a loop that holds a conditional node, of which a condition can have only one.
    Nested,
}

/// What becomes of a conditional node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Node(Hindrance),
    Gate,
    /// With this many passes in the body.
    Unrolled(u64),
}

/// Of nodes that can stand behind a gate.
#[derive(Clone, Copy, Default)]
struct Skipped {
    cost: u64,
    has_node: bool,
}

struct Chooser<'a> {
    program: &'a Program,
    cost: &'a dyn Fn(NodeId) -> Option<u64>,
    /// By condition, whether only a yield keeps a helper from setting it. An IF with such a one is
    /// a guard.
    is_unconditional: Vec<bool>,
    earlier: Option<&'a [Form]>,
    forms: Vec<Form>,
}

/// By condition of a lowered program. `cost` gives that of a step, if it can stand behind a gate.
///
/// A node that the program's `earlier` graph has kept stays one. So values that take turns cost one
/// new graph each at most.
pub(crate) fn gate(
    program: &Program,
    cost: &dyn Fn(NodeId) -> Option<u64>,
    earlier: Option<&[Form]>,
) -> Vec<Form> {
    let count = program.conditions.len();
    let (mut is_unconditional, forms) = (vec![false; count], vec![Form::Gate; count]);
    for node in &program.nodes {
        if let Op::Helper(helper) = &node.op {
            for &Setter(condition, rule) in &helper.setters {
                is_unconditional[condition.0] = rule == Rule::Always;
            }
        }
    }
    let mut chooser = Chooser { program, cost, is_unconditional, earlier, forms };
    let outermost =
        program.root.iter().filter(|&&id| matches!(program[id].op, Op::Conditional(..)));
    outermost.for_each(|&node| _ = chooser.node(node));
    chooser.forms
}

impl Chooser<'_> {
    /// It goes on after a hindrance, to decide on the conditional nodes behind that.
    fn bodies(&mut self, node: NodeId) -> Result<Skipped, Hindrance> {
        let (program, mut sum) = (self.program, Ok(Skipped::default()));
        for &inner in program[node].bodies.iter().flatten() {
            let next = self.node(inner);
            sum = sum.and_then(|Skipped { cost, has_node }| {
                next.map(|it| Skipped {
                    cost: cost.saturating_add(it.cost),
                    has_node: has_node || it.has_node,
                })
            });
        }
        sum
    }

    fn node(&mut self, node: NodeId) -> Result<Skipped, Hindrance> {
        let (kind, condition) = match self.program[node].op {
            Op::Conditional(kind, condition) => (kind, condition),
            Op::Helper(_) => return Ok(Skipped { cost: 1, has_node: false }),
            ref op @ (Op::Step(_) | Op::Probe) => {
                let cost = (self.cost)(node).ok_or(Hindrance::Step(node))?;
                // A program that is profiled keeps the gates that it has otherwise.
                let cost = if *op == Op::Probe { 0 } else { cost };
                return Ok(Skipped { cost, has_node: false });
            }
            _ => return self.bodies(node),
        };
        let body = self.bodies(node);
        let limit = if self.is_unconditional[condition.0] { MAX_GUARD_COST } else { MAX_COST };
        let decide = |body: Skipped| match kind {
            ConditionalKind::While if body.has_node => Err(Hindrance::Nested),
            ConditionalKind::While if body.cost <= MAX_COST => {
                let passes = MAX_PASSES.min(1 + MAX_SPARE_COST / body.cost);
                Ok((
                    Form::Unrolled(passes),
                    Skipped { cost: body.cost + NODE_COST, has_node: true },
                ))
            }
            ConditionalKind::If if body.cost <= limit => Ok((Form::Gate, body)),
            _ => Err(Hindrance::Long),
        };
        let outcome = match (kind, self.earlier.map(|forms| forms[condition.0])) {
            (ConditionalKind::Switch(_), _) => Err(Hindrance::Switch),
            (_, Some(Form::Node(hindrance))) => Err(hindrance),
            _ => body.and_then(decide),
        };
        self.forms[condition.0] = outcome.map_or_else(Form::Node, |(form, _)| form);
        match outcome {
            Ok((_, skipped)) => Ok(skipped),
            Err(_) if self.program.starts_itself(condition) => Err(Hindrance::SelfStarting),
            Err(_) => Ok(Skipped { cost: NODE_COST, has_node: true }),
        }
    }
}
