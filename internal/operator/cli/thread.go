package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/registry"
)

const postsPageSize = 500

func newThreadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "thread",
		Short: "Read, add to, export and verify a workflow's thread",
		Long: "Each workflow has one thread. Every revision of a step posts itself there, and\n" +
			"people reply. Nothing is edited or deleted, and reading needs no token.",
	}
	server := addClientFlags(cmd)
	cmd.AddCommand(newThreadShowCommand(server), newThreadPostCommand(server), newThreadExportCommand(server), newThreadVerifyCommand(server))
	return cmd
}

func checkWorkflow(name string) error {
	if registry.CheckStep(name) == nil {
		return wrongCall("%s is a step; its thread is that of the workflow %s", name, registry.Workflow(name))
	}
	if err := registry.CheckName(name); err != nil {
		return wrongCall("the workflow %w", err)
	}
	return nil
}

// thread reads all of a workflow's posts.
func (c *client) thread(ctx context.Context, workflow string) ([]*pb.Post, error) {
	if err := checkWorkflow(workflow); err != nil {
		return nil, err
	}
	return collect(paged(func(token string) ([]*pb.Post, string, error) {
		resp, err := pb.NewThreadsClient(c).ListPosts(ctx, &pb.ListPostsRequest{Workflow: workflow, PageSize: postsPageSize, PageToken: token})
		return resp.GetPosts(), resp.GetNextPageToken(), err
	}))
}

// verifyServerThread is the error to end with after a thread has been put out as it is.
func verifyServerThread(posts []*pb.Post) error {
	if err := registry.VerifyThread(posts, nil); err != nil {
		return fmt.Errorf("the server's own thread is broken: %w", err)
	}
	return nil
}

func newThreadShowCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{Use: "show WORKFLOW", Short: "Print a thread", Args: arguments("WORKFLOW")}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		posts, err := c.thread(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		err = printResult(cmd, *asJSON, &pb.ListPostsResponse{Posts: posts}, postsText(posts))
		return cmp.Or(err, verifyServerThread(posts))
	})
	return cmd
}

// postsText sets all text behind a bar, so that none can pass for the start of another post.
func postsText(posts []*pb.Post) string {
	out, thread := new(strings.Builder), &explain.Thread{}
	for _, p := range posts {
		thread.Add(p)
	}
	for i, p := range posts {
		title := fmt.Sprintf("Post %d, %s", p.GetNumber(), explain.Time(p.GetTime().AsTime()))
		switch {
		case p.GetKind() == pb.PostKind_POST_KIND_REVISION:
			title += fmt.Sprintf(", revision %d of %s", p.GetRevision(), p.GetStep())
		case p.GetReplyTo() > 0:
			title += fmt.Sprintf(", in reply to post %d", p.GetReplyTo())
		}
		if i > 0 {
			fmt.Fprintln(out)
		}
		fmt.Fprintln(out, safe(title+", by "+cmp.Or(p.GetAuthor(), "an unnamed author")))
		switch sequel := thread.Sequel(p); {
		case sequel.InForce:
			fmt.Fprintln(out, "  In force.")
		case sequel.ReplacedBy > 0:
			fmt.Fprintf(out, "  Replaced: the rule in force is post %d.\n", sequel.ReplacedBy)
		case len(sequel.Corrections) > 0:
			fmt.Fprintf(out, "  Corrected by its author, last in post %d.\n", sequel.Corrections[len(sequel.Corrections)-1])
		}
		for line := range strings.SplitSeq(safeLines(p.GetText()), "\n") {
			// The first part of a line stands out from the rest of it.
			fmt.Fprintln(out, strings.TrimRight(strings.Replace(wrap(line, "  |   "), "  |   ", "  | ", 1), " "))
		}
	}
	return out.String()
}
