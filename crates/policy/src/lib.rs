//! Istio security resources, compiled to indexed tables that give verdicts.
