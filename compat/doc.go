// Package compat holds what earlier releases published and stored, and the tests
// that hold today's code to it. See docs/compatibility.md.
package compat
