// Package compat holds what earlier releases published and stored, and the tests
// that hold today's code to it. See docs/code.md.
package compat
