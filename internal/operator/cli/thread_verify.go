package cli

import (
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/threadexport"
	"github.com/retryledger/retryledger/registry"
)

// verification is what `thread verify` found.
type verification struct {
	Intact   bool   `json:"intact"`
	Online   bool   `json:"online"`
	Workflow string `json:"workflow,omitempty"`
	// Of an intact file: how many posts it has, the last one's hash, and how many the server has gained.
	Posts      int    `json:"posts,omitempty"`
	Hash       string `json:"hash,omitempty"`
	LaterPosts int    `json:"laterPosts,omitempty"`
	// Of any other: what is wrong, and in which post if it is in one.
	Fault       string `json:"fault,omitempty"`
	ChangedPost uint64 `json:"changedPost,omitempty"`
}

func newThreadVerifyCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify FILE",
		Short: "Check an export, and name the first post that was changed",
		Long: "Check an export of any format; - is standard input. Offline, that finds any edit\n" +
			"unless the hashes were made anew to fit it, or the last posts were cut off with the\n" +
			"heading made to fit. So compare the last hash that it prints with one that you trust.\n" +
			"With --online or --server, each post is also compared with the server's, and later\n" +
			"posts are counted. The exit status is 1 if the file was changed.",
		Args: arguments("FILE"),
	}
	online := cmd.Flags().Bool("online", false, "compare with the server's thread too (implied by --server)")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		data, err := readInput(cmd, args[0])
		if err != nil {
			return err
		}
		v := verification{Online: *online || cmd.Flags().Changed("server")}
		if err := v.check(cmd, server, data); err != nil {
			return err
		}
		err = printResult(cmd, *asJSON, v, v.text())
		if err == nil && !v.Intact {
			return fmt.Errorf("%s: %s", args[0], v.Fault)
		}
		return err
	}
	return cmd
}

// check fills in v. Its error is a failure to ask the server, never a fault in the file.
func (v *verification) check(cmd *cobra.Command, server *clientFlags, data []byte) error {
	export, fault := threadexport.Read(data)
	if fault != nil {
		v.Fault = fault.Error()
		return nil
	}
	v.Workflow, fault = export.Workflow, export.Verify()
	if v.Online {
		c, err := server.dial()
		if err != nil {
			return err
		}
		defer c.Close()
		original, err := c.thread(cmd.Context(), export.Workflow)
		if err != nil {
			return errors.Join(fault, err)
		}
		if fault = export.Compare(original); fault == nil {
			v.LaterPosts = len(original) - len(export.Posts)
		}
	}
	if changed, ok := errors.AsType[*registry.ThreadError](fault); ok {
		v.ChangedPost = changed.Number
	}
	if fault != nil {
		v.Fault = fault.Error()
		return nil
	}
	v.Intact, v.Posts = true, len(export.Posts)
	v.Hash = hex.EncodeToString(export.Posts[v.Posts-1].GetHash())
	return nil
}

// text is empty for a changed file, which the command reports as an error.
func (v verification) text() string {
	if !v.Intact {
		return ""
	}
	scope := "Checked offline, which cannot show a forgery that was hashed anew. Compare the\nhash with one that you trust, or add --online."
	if v.Online {
		scope = "Each is the same as on the server."
	}
	if v.LaterPosts > 0 {
		scope += fmt.Sprintf(" The thread has gained %s since.", explain.Count(v.LaterPosts, "post"))
	}
	return fmt.Sprintf("Intact: %s of the thread of %s.\nThe last hash is %s.\n%s\n", explain.Count(v.Posts, "post"), v.Workflow, v.Hash, scope)
}
