package explain

import (
	"regexp"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Command is a retryledger command about one operation.
type Command struct {
	// Verb is the subcommand of "ops".
	Verb string
	Key  *pb.OperationKey
	// Flags are the remaining words, unquoted.
	Flags []string
}

// Show is the command that shows an operation.
func Show(key *pb.OperationKey) Command { return Command{Verb: "show", Key: key} }

// Line writes the command for a POSIX shell, with further flags such as --server.
func (c Command) Line(flags ...string) string {
	head, args := []string{"retryledger", "ops", c.Verb}, []string{c.Key.GetStep(), c.Key.GetId()}
	flags = slices.Concat(flags, c.Flags)
	if scope := c.Key.GetScope(); scope != "" {
		flags = append([]string{"--scope", scope}, flags...)
	}
	words := slices.Concat(head, args, flags)
	if strings.HasPrefix(args[0], "-") || strings.HasPrefix(args[1], "-") {
		words = slices.Concat(head, flags, []string{"--"}, args)
	}
	for i, word := range words {
		words[i] = Quote(word)
	}
	return strings.Join(words, " ")
}

var plainWord = regexp.MustCompile(`^[\w./:@+,-]+$`)

// Quote makes text one word to a POSIX shell.
func Quote(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
